"""What is stored of sandboxes: their rows, their snapshots and their ephemeral nodes. It outlives their VMs."""

import hashlib
import secrets
import time
from typing import Any, Literal

from pydantic import BaseModel, Field, Json
from pydantic_core import to_json

from treesearch.errors import Conflict, NotFound
from treesearch.lineage.command_keys import CommandKeys
from treesearch.lineage.database import Database
from treesearch.lineage.graph import Graph
from treesearch.lineage.listing import Listing
from treesearch.lineage.nodes import NodeHeader
from treesearch.models.lifetime import Lifetime, SandboxOptions, Snapshot
from treesearch.models.network import Network
from treesearch.models.projects import DEFAULT_PROJECT
from treesearch.models.records import SandboxRecord

_JSON = "options", "e2b_fields", "network"
_COLUMN_NAMES = {"evicted": "dormant", "e2b_fields": "echo"}


class SandboxSpec(BaseModel):
    """What a new sandbox is to be."""

    project: str
    source: str = Field(description="The template, snapshot or node that the caller named.")
    runtime: str | None = Field(None, description="That of its tree, which is new if `source` is a template.")
    options: SandboxOptions = Field(default_factory=SandboxOptions)
    first_timeout: float | None = Field(None, description="For its first run, in place of that of the options.")
    network: Network | Literal[False] | None = Field(None, description="None means that of its tree.")
    private: bool | None = Field(None, description="Whether traffic to its ports needs a token.")
    e2b_fields: dict[str, Any] = Field(default_factory=dict, description="What E2B's clients expect to be told again.")
    key: str | None = Field(None, description="A retry under the same key gets the same sandbox.")
    request: str | None = Field(None, description="What that retry must repeat. None lets anything pass.")
    position: int = Field(0, description="Among the sandboxes of its request.")

    @property
    def is_private(self) -> bool:
        """Programs that know of no projects reach ports by a sandbox's id alone."""
        return self.project != DEFAULT_PROJECT if self.private is None else self.private

    @property
    def stored_key(self) -> str | None:
        return self.key and f"{f'/{self.position}/' if self.position else ''}{self.project}/{self.key}"

    def at(self, position: int) -> "SandboxSpec":
        return self.model_copy(update={"position": position})


class SandboxRow(BaseModel):
    """All that is stored about a sandbox, its secrets included."""

    id: str
    project: str
    tree: str
    node: str
    state: Literal["running", "paused"]
    recovered: bool = Field(description="It lost a VM, and with it whatever it did after `node`.")
    evicted: bool = Field(validation_alias="dormant", description="Paused by the server, unknown to its owner.")
    reboot: bool = Field(description="Its next resume is to keep only the disk.")
    network: Json[Network | Literal[False]] | None
    source: str
    options: Json[SandboxOptions]
    e2b_fields: Json[dict[str, Any]] = Field(validation_alias="echo")
    token: str
    traffic_token: str | None
    expires: float | None = Field(description="When its time to live ends or, if it is paused, its retention.")
    since: float = Field(description="When it was started, or last resumed from a pause.")
    created: float

    @property
    def paused_by_user(self) -> bool:
        """Whether it is paused in its owner's eyes."""
        return self.state == "paused" and not self.evicted

    @property
    def private(self) -> bool:
        return self.traffic_token is not None

    @property
    def issued_traffic_token(self) -> str:
        """A public sandbox has one too, because E2B's clients send nothing else with their calls on code contexts."""
        return self.traffic_token or hashlib.sha256(f"traffic {self.token}".encode()).hexdigest()

    @property
    def read_only_id(self) -> str:
        """What a read-only caller is told. The id of a public sandbox opens its ports, and so resumes it."""
        return self.id if self.private else hashlib.sha256(f"read {self.token}".encode()).hexdigest()[: len(self.id)]

    def record(self) -> SandboxRecord:
        lifetime = self.options.model_dump(include=set(Lifetime.model_fields))
        return SandboxRecord(**dict(self), metadata=self.options.metadata, lifetime=lifetime, private=self.private)

    def spec(self) -> SandboxSpec:
        """For another sandbox like it."""
        return SandboxSpec(**dict(self), private=self.private)


class SandboxTable:
    def __init__(self, db: Database, graph: Graph) -> None:
        self._db = db
        self.snapshots, self.ephemeral = SnapshotTable(db), EphemeralNodes(db, graph)
        self.commands = CommandKeys(db, graph)

    def get(self, sandbox: str) -> SandboxRow:
        if rows := self._select("id = ?", sandbox):
            return rows[0]
        raise NotFound(f"there is no sandbox {sandbox!r}")

    def all(self, tree: str | None = None) -> Listing[SandboxRow]:
        sql = "select id from sandboxes where ?1 is null or tree = ?1 order by created, id"
        return Listing(self.get, self._db.values(sql, tree))

    def of_project(self, project: str) -> Listing[SandboxRow]:
        sql = "select id from sandboxes where tree in (select id from trees where project = ?) order by created, id"
        return Listing(self.get, self._db.values(sql, project))

    def by_key(self, spec: SandboxSpec) -> SandboxRow | None:
        """The one that an earlier attempt started."""
        if not (earlier := self._db.row("select id, request from sandboxes where key = ?", spec.stored_key)):
            return None
        if spec.request not in (None, earlier["request"]):
            raise Conflict(f"key {spec.key!r} names another request, which started {earlier['id']}; use a new key")
        return self.get(earlier["id"])

    def expired(self) -> list[str]:
        return self._db.values("select id from sandboxes where expires <= ?", time.time())

    def add(self, sandbox: str, node: NodeHeader, spec: SandboxSpec) -> None:
        self._db.insert(
            "sandboxes",
            id=sandbox,
            tree=node.tree,
            node=node.id,
            state="running",
            token=secrets.token_hex(32),
            traffic_token=secrets.token_hex(32) if spec.is_private else None,
            key=spec.stored_key,
            expires=deadline(spec.options.timeout if spec.first_timeout is None else spec.first_timeout),
            since=(now := time.time()),
            created=now,
            **_columns({name: value for name, value in spec if name in ("source", "request", *_JSON)}),
        )

    def update(self, sandbox: str, **changes: object) -> None:
        self._db.update("sandboxes", "id", sandbox, **_columns(changes))

    def delete(self, sandbox: str) -> None:
        self._db.run("delete from sandboxes where id = ?", sandbox)

    def recover(self) -> None:
        """No VM survives the server, so any sandbox left running is back at its last node."""
        for row in self._select("state = 'running'"):
            expires = row.expires if row.options.on_timeout == "delete" else deadline(row.options.retention)
            self.update(row.id, state="paused", recovered=True, expires=expires)

    def _select(self, where: str, *parameters: object) -> list[SandboxRow]:
        sql = f"select * from (select sandboxes.*, project from sandboxes join trees on trees.id = tree) where {where}"
        return [SandboxRow(**row) for row in self._db.rows(sql, *parameters)]


class SnapshotTable:
    """A snapshot is a name for a node."""

    def __init__(self, db: Database) -> None:
        self._db = db

    def find(self, project: str, name: str) -> Snapshot | None:
        row = self._db.row("select * from snapshots where project = ? and name = ?", project, name)
        return Snapshot(**row) if row else None

    def all(self, project: str) -> list[Snapshot]:
        sql = "select * from snapshots where project = ? order by created"
        return [Snapshot(**row) for row in self._db.rows(sql, project)]

    def put(self, project: str, name: str, tree: str, node: str, sandbox: str, reboot: bool) -> Snapshot:
        snapshot = Snapshot(name=name, tree=tree, node=node, sandbox=sandbox, reboot=reboot, created=time.time())
        self.delete(project, name)
        self._db.insert("snapshots", project=project, **dict(snapshot))
        return snapshot

    def delete(self, project: str, name: str) -> None:
        self._db.run("delete from snapshots where project = ? and name = ?", project, name)


class EphemeralNodes:
    """The nodes that go when their sandbox does.

    Only a tree that was made for a sandbox has any: its root, and what pauses, forks and snapshots captured.
    """

    def __init__(self, db: Database, graph: Graph) -> None:
        self._db, self._graph = db, graph

    def add_root(self, node: str, tree: str, sandbox: str) -> None:
        self._db.insert("transients", node=node, tree=tree, sandbox=sandbox)

    def add(self, node: str, tree: str, sandbox: str) -> None:
        sql = "insert into transients select ?1, ?2, ?3 where exists (select 1 from transients where tree = ?2)"
        self._db.run(sql, node, tree, sandbox)

    def trees(self) -> list[str]:
        return self._db.values("select distinct tree from transients")

    def unneeded(self, tree: str, in_use: set[str]) -> set[str]:
        """Those of deleted sandboxes that lead to nothing anyone wants."""
        sql = """select nodes.id from transients join nodes on nodes.id = node
            where transients.tree = ?1 and sandbox not in (select id from sandboxes where tree = ?1)
            and not pinned and reward is null and node not in (select node from sandboxes where tree = ?1)
            and node not in (select node from snapshots where tree = ?1)"""
        free = set(self._db.values(sql, tree)) - in_use
        return free - self._graph.with_ancestors(self._graph.with_other_children(free))


def deadline(seconds: float | None) -> float | None:
    return None if seconds is None else time.time() + seconds


def _columns(values: dict[str, object]) -> dict[str, object]:
    encoded = {name: to_json(values[name]).decode() for name in _JSON if values.get(name) is not None}
    return {_COLUMN_NAMES.get(name, name): value for name, value in (values | encoded).items()}
