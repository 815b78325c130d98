"""Snapshots, which are names for nodes."""

import time

from treesearch.lineage.database import Database
from treesearch.models.lifetime import Snapshot


class SnapshotTable:
    def __init__(self, db: Database) -> None:
        self._db = db

    def find(self, name: str) -> Snapshot | None:
        row = self._db.row("select * from snapshots where name = ?", name)
        return Snapshot(**row) if row else None

    def all(self) -> list[Snapshot]:
        return [Snapshot(**row) for row in self._db.rows("select * from snapshots order by created")]

    def put(self, name: str, tree: str, node: str, sandbox: str, reboot: bool) -> Snapshot:
        snapshot = Snapshot(name=name, tree=tree, node=node, sandbox=sandbox, reboot=reboot, created=time.time())
        self.delete(name)
        self._db.insert("snapshots", **dict(snapshot))
        return snapshot

    def delete(self, name: str) -> None:
        self._db.run("delete from snapshots where name = ?", name)
