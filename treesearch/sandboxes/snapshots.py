"""Where sandboxes start from, and what is left when they go."""

import logging
from contextlib import ExitStack

from storage.concurrency import uncancellable
from treesearch.collector import Collector
from treesearch.context import Context
from treesearch.errors import Conflict, NotFound, TreesearchError
from treesearch.lineage.sandboxes import SandboxRow
from treesearch.lineage.templates import HIDDEN
from treesearch.models.lifetime import Snapshot
from treesearch.sandboxes.runtime import SandboxRuntime

log = logging.getLogger(__name__)


class SnapshotManager:
    def __init__(self, context: Context, vms: SandboxRuntime, collector: Collector) -> None:
        self._context, self._lineage, self._vms, self._collector = context, context.lineage, vms, collector
        self._records, self._transients = self._lineage.sandboxes.snapshots, self._lineage.sandboxes.transients

    async def origin(self, source: str, sandbox: str, holds: ExitStack) -> tuple[str, bool]:
        """The node that `source` means, held, and whether only its disk counts. A template means a new tree."""
        if not source.startswith(HIDDEN) and (template := self._lineage.templates.find(source)):
            async with self._lineage.writing():
                tree = self._lineage.trees.get(self._lineage.trees.add(None, template))
                self._transients.add_root(tree.root, tree.id, sandbox)
                holds.enter_context(self._context.holding(tree.root))
            return tree.root, False
        node, reboot = (found.node, found.reboot) if (found := self._records.find(source)) else (source, False)
        try:
            holds.enter_context(self._context.holding(node))
        except NotFound:
            known = ", ".join(template.name for template in self._lineage.templates.listed()[:20])
            raise NotFound(f"there is no template, snapshot or node {source!r}; the templates are: {known}") from None
        return node, reboot

    async def take(self, sandbox: str, name: str | None = None, reboot: bool = False) -> Snapshot:
        """Name its present state, and keep that from any prune. A name in use moves; the default is the node's id."""
        if name and self._lineage.templates.find(name):
            raise Conflict(f"{name!r} is the name of a template; choose another")
        former = self._records.find(name or "")

        async def take(entry: SandboxRow) -> Snapshot:
            node = await self._vms.present(entry)
            async with self._lineage.writing():
                return self._records.put(name or node, entry.tree, node, sandbox, reboot or entry.reboot)

        snapshot = await self._vms.locked(sandbox, take)
        if former:
            await self.tidy(former.tree)
        return snapshot

    async def delete(self, name: str) -> None:
        if not (snapshot := self._records.find(name)):
            raise NotFound(f"there is no snapshot {name!r}")
        async with self._lineage.writing():
            self._records.delete(name)
        await self.tidy(snapshot.tree)

    async def tidy(self, tree: str) -> None:
        """Remove what only deleted sandboxes needed. If that fails, the server's next start tries again."""

        def leftovers() -> set[str]:
            return set(self._transients.leftovers(tree, {*self._context.prune_protected, *self._context.in_flight}))

        try:
            if leftovers():
                await uncancellable(self._collector.purge(tree, leftovers))
        except TreesearchError as error:
            log.warning("Tree %s keeps nodes that no sandbox needs: %s", tree, error)
