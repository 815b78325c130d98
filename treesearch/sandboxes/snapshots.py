"""Snapshots, and the ephemeral nodes that go once no sandbox or snapshot needs them."""

import logging

from storage.concurrency import uncancellable
from treesearch.collector import Collector
from treesearch.context import Context
from treesearch.errors import Conflict, NotFound, TreesearchError
from treesearch.models.lifetime import Snapshot
from treesearch.sandboxes.runtime import SandboxRuntime, locked
from treesearch.sandboxes.state import Sandbox

log = logging.getLogger(__name__)


class SnapshotManager:
    def __init__(self, context: Context, runtime: SandboxRuntime, collector: Collector) -> None:
        self._context, self._lineage, self._runtime, self._collector = context, context.lineage, runtime, collector
        self._table, self._ephemeral = self._lineage.sandboxes.snapshots, self._lineage.sandboxes.ephemeral
        self.find, self.all = self._table.find, self._table.all

    async def take(self, id: str, name: str | None = None, reboot: bool = False) -> Snapshot:
        """Name its present state, and keep that from any prune. A name in use moves; the default is the node's id."""
        project = (row := self._lineage.sandboxes.get(id)).project
        self._context.require_features(row.tree, ["reboot"] if reboot else [])
        if name and self._lineage.templates.find(name, project):
            raise Conflict(f"{name!r} is the name of a template; choose another")
        former = self.find(project, name or "")
        snapshot = await self._take(id, name, reboot)
        if former:
            await self.purge_ephemeral(former.tree)
        return snapshot

    async def delete(self, project: str, name: str) -> None:
        if not (snapshot := self.find(project, name)):
            raise NotFound(f"there is no snapshot {name!r}")
        async with self._lineage.deleting():
            self._table.delete(project, name)
        await self.purge_ephemeral(snapshot.tree)

    async def purge_ephemeral(self, tree: str) -> None:
        """Remove what only deleted sandboxes needed. If that fails, the server's next start tries again."""

        def unneeded() -> set[str]:
            return self._ephemeral.unneeded(tree, {*self._context.prune_protected, *self._context.in_flight})

        try:
            if unneeded():
                await uncancellable(self._collector.purge(tree, unneeded))
        except TreesearchError as error:
            log.warning("Tree %s keeps nodes that no sandbox needs: %s", tree, error)

    @locked
    async def _take(self, sandbox: Sandbox, name: str | None, reboot: bool) -> Snapshot:
        node, row = await self._runtime.as_node(sandbox), sandbox.row
        async with self._lineage.writing():
            return self._table.put(row.project, name or node, row.tree, node, row.id, reboot or row.reboot)
