"""The sandboxes' records: which node each stands on. They outlive the server, though their VMs do not."""

import time

from treesearch.errors import NotFound
from treesearch.lineage.database import Database, new_id
from treesearch.lineage.nodes import Place
from treesearch.records import SandboxRecord


class Sandboxes:
    def __init__(self, db: Database) -> None:
        self._db = db

    def get(self, sandbox: str) -> SandboxRecord:
        if row := self._db.row("select * from sandboxes where id = ?", sandbox):
            return SandboxRecord(**row)
        raise NotFound(f"there is no sandbox {sandbox!r}")

    def all(self, tree: str | None = None) -> list[SandboxRecord]:
        rows = self._db.rows("select * from sandboxes where ?1 is null or tree = ?1 order by created", tree)
        return [SandboxRecord(**row) for row in rows]

    def add(self, node: Place) -> str:
        sandbox = new_id()
        self._db.insert("sandboxes", id=sandbox, tree=node.tree, node=node.id, state="running", created=time.time())
        return sandbox

    def update(self, sandbox: str, **changes: object) -> None:
        self._db.update("sandboxes", "id", sandbox, **changes)

    def delete(self, sandbox: str) -> None:
        self._db.run("delete from sandboxes where id = ?", sandbox)

    def recover(self) -> None:
        """No VM survives the server, so any sandbox left running is back at its last node."""
        self._db.run("update sandboxes set state = 'paused', recovered = true where state = 'running'")
