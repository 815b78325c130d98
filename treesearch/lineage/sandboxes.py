"""The sandboxes' rows: each one's current node and options. They outlive the server, though their VMs do not."""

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

_JSON = "options", "e2b_fields", "network"
_COLUMN_NAMES = {"evicted": "dormant", "e2b_fields": "echo"}


class SandboxSpec(BaseModel):
    """What a new sandbox is to be."""

    source: str = Field(description="The template, snapshot or node that the caller named.")
    options: SandboxOptions = Field(default_factory=SandboxOptions)
    first_timeout: float | None = Field(None, description="For its first run, in place of that of the options.")
    network: Network | Literal[False] | None = Field(None, description="None means that of its tree.")
    private: bool = Field(False, description="Whether traffic to its ports needs a token.")
    e2b_fields: dict[str, Any] = Field(default_factory=dict, description="What E2B's clients expect to be told again.")
    key: str | None = Field(None, description="A retry under the same key gets the same sandbox.")


class SandboxRow(BaseModel):
    """All that is stored about a sandbox, its secrets included."""

    id: str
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

    def record(self) -> SandboxRecord:
        lifetime = self.options.model_dump(include=set(Lifetime.model_fields))
        return SandboxRecord(**dict(self), metadata=self.options.metadata, lifetime=lifetime)

    def spec(self) -> SandboxSpec:
        """For another sandbox like it."""
        return SandboxSpec(**dict(self), private=self.private)


class SandboxTable:
    def __init__(self, db: Database) -> None:
        self._db = db
        self.snapshots, self.ephemeral = SnapshotTable(db), EphemeralNodes(db)

    def get(self, sandbox: str) -> SandboxRow:
        if rows := self._select("id = ?", sandbox):
            return rows[0]
        raise NotFound(f"there is no sandbox {sandbox!r}")

    def all(self, tree: str | None = None) -> list[SandboxRow]:
        return self._select("?1 is null or tree = ?1 order by created, id", tree)

    def by_key(self, key: str) -> SandboxRow | None:
        return next(iter(self._select("key = ?", key)), None)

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
            traffic_token=secrets.token_hex(32) if spec.private else None,
            expires=deadline(spec.options.timeout if spec.first_timeout is None else spec.first_timeout),
            since=(now := time.time()),
            created=now,
            **_columns({name: value for name, value in spec if name not in ("private", "first_timeout")}),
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
        return [SandboxRow(**row) for row in self._db.rows(f"select * from sandboxes where {where}", *parameters)]


def deadline(seconds: float | None) -> float | None:
    return None if seconds is None else time.time() + seconds


def _columns(values: dict[str, object]) -> dict[str, object]:
    encoded = {name: to_json(values[name]).decode() for name in _JSON if values.get(name) is not None}
    return {_COLUMN_NAMES.get(name, name): value for name, value in (values | encoded).items()}
