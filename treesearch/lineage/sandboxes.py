"""The sandboxes' records: which node each stands on. They outlive the server, though their VMs do not."""

import hashlib
import secrets
import time
from typing import Any, Literal

from pydantic import BaseModel, Field, Json
from pydantic_core import to_json

from treesearch.errors import NotFound
from treesearch.lineage.database import Database
from treesearch.lineage.ephemeral import EphemeralNodes
from treesearch.lineage.nodes import NodeHeader
from treesearch.lineage.snapshots import SnapshotTable
from treesearch.models.lifetime import Lifetime, SandboxOptions
from treesearch.models.network import Network
from treesearch.models.records import SandboxRecord

_JSON = "options", "echo", "network"


class SandboxSpec(BaseModel):
    """What a new sandbox is to be."""

    source: str = Field(description="The template, snapshot or node that the caller named.")
    options: SandboxOptions = Field(default_factory=SandboxOptions)
    first_timeout: float | None = Field(None, description="For its first run, in place of that of the options.")
    network: Network | Literal[False] | None = Field(None, description="None means that of its tree.")
    private: bool = Field(False, description="Whether traffic to its ports needs a token.")
    echo: dict[str, Any] = Field(default_factory=dict, description="What E2B clients expect to be told again.")
    key: str | None = Field(None, description="A retry under the same key gets the same sandbox.")


class SandboxRow(BaseModel):
    """All that is stored about a sandbox, its secrets included."""

    id: str
    tree: str
    node: str
    state: Literal["running", "paused"]
    recovered: bool
    dormant: bool = Field(description="Paused by the server and not by its owner, who need never notice.")
    reboot: bool = Field(description="Its next resume is to keep only the disk.")
    network: Json[Network | Literal[False]] | None
    source: str
    options: Json[SandboxOptions]
    echo: Json[dict[str, Any]]
    token: str
    traffic_token: str | None
    expires: float | None = Field(description="When its time to live ends or, if it is paused_by_user, its retention.")
    since: float = Field(description="When it was started, or last resumed from a rest.")
    created: float

    @property
    def paused_by_user(self) -> bool:
        """Whether it is paused in its owner's eyes."""
        return self.state == "paused" and not self.dormant

    @property
    def issued_traffic_token(self) -> str:
        """A public sandbox has one too, because E2B's clients send nothing else with their calls on code contexts."""
        return self.traffic_token or hashlib.sha256(f"traffic {self.token}".encode()).hexdigest()

    def record(self) -> SandboxRecord:
        lifetime = self.options.model_dump(include=set(Lifetime.model_fields))
        return SandboxRecord(**dict(self), metadata=self.options.metadata, lifetime=lifetime)

    def plan(self) -> SandboxSpec:
        """For another sandbox like it."""
        return SandboxSpec(**dict(self), private=self.traffic_token is not None)


class SandboxTable:
    def __init__(self, db: Database) -> None:
        self._db = db
        self.snapshots, self.transients = SnapshotTable(db), EphemeralNodes(db)

    def entry(self, sandbox: str) -> SandboxRow:
        if entries := self._select("id = ?", sandbox):
            return entries[0]
        raise NotFound(f"there is no sandbox {sandbox!r}")

    def entries(self, tree: str | None = None) -> list[SandboxRow]:
        return self._select("?1 is null or tree = ?1 order by created, id", tree)

    def get(self, sandbox: str) -> SandboxRecord:
        return self.entry(sandbox).record()

    def all(self, tree: str | None = None) -> list[SandboxRecord]:
        return [entry.record() for entry in self.entries(tree)]

    def by_key(self, key: str) -> SandboxRow | None:
        return next(iter(self._select("key = ?", key)), None)

    def expired(self) -> list[str]:
        return self._db.values("select id from sandboxes where expires <= ?", time.time())

    def add(self, sandbox: str, node: NodeHeader, plan: SandboxSpec) -> None:
        self._db.insert(
            "sandboxes",
            id=sandbox,
            tree=node.tree,
            node=node.id,
            state="running",
            token=secrets.token_hex(32),
            traffic_token=secrets.token_hex(32) if plan.private else None,
            expires=after(plan.options.timeout if plan.first_timeout is None else plan.first_timeout),
            since=(now := time.time()),
            created=now,
            **_columns({name: value for name, value in plan if name not in ("private", "first_timeout")}),
        )

    def update(self, sandbox: str, **changes: object) -> None:
        self._db.update("sandboxes", "id", sandbox, **_columns(changes))

    def delete(self, sandbox: str) -> None:
        self._db.run("delete from sandboxes where id = ?", sandbox)

    def recover(self) -> None:
        """No VM survives the server, so any sandbox left running is back at its last node."""
        for entry in self._select("state = 'running'"):
            expires = entry.expires if entry.options.on_timeout == "delete" else after(entry.options.retention)
            self.update(entry.id, state="paused", recovered=True, expires=expires)

    def _select(self, where: str, *parameters: object) -> list[SandboxRow]:
        return [SandboxRow(**row) for row in self._db.rows(f"select * from sandboxes where {where}", *parameters)]


def after(seconds: float | None) -> float | None:
    return None if seconds is None else time.time() + seconds


def _columns(values: dict[str, object]) -> dict[str, object]:
    return values | {name: to_json(values[name]).decode() for name in _JSON if values.get(name) is not None}
