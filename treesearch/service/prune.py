"""prune: choose the snapshots to free. The `Collector` gives their bytes back before the reply."""

from storage.concurrency import uncancellable
from treesearch.collector import Collector
from treesearch.context import Context
from treesearch.errors import Conflict, InvalidRequest
from treesearch.models.records import Pruned
from treesearch.models.requests import Prune, PruneNode, PruneTree


class Pruner:
    def __init__(self, context: Context, collector: Collector) -> None:
        self._context, self._lineage, self._collector = context, context.lineage, collector
        self._nodes, self._graph = context.lineage.nodes, context.lineage.graph

    async def prune_node(self, node: str, request: PruneNode) -> Pruned:
        async with self._collector.lock:
            tree, chosen = self._nodes.header(node).tree, self._graph.subtree(node) if request.subtree else {node}
            return await uncancellable(self._collector.drop(tree, chosen, request.purge, request.dry_run))

    async def prune_tree(self, name: str, request: PruneTree) -> Pruned:
        async with self._collector.lock:
            tree = self._lineage.trees.resolve(name)
            if request.max_bytes is not None:
                return await uncancellable(self._fit(tree, request.max_bytes, request))
            if request.reroot is not None:
                kept = await self._reroot(tree, request.reroot, request.dry_run)
            else:
                kept = self._best_paths(tree, request.keep_best or 0)
            chosen = self._nodes.ids(tree, only_ready=not request.purge) - kept
            return await uncancellable(self._collector.drop(tree, chosen, request.purge, request.dry_run))

    async def _fit(self, tree: str, max_bytes: int, request: Prune) -> Pruned:
        """A dropped snapshot's bytes stay while descendants need them, so it may take several rounds."""
        total, taken, records = Pruned(nodes=0, bytes_freed=0), set[str](), self._nodes.large.of_tree(tree)
        if records >= max_bytes and not request.purge:  # Even with no snapshot left, the tree would not fit.
            max_bytes += records
        while chosen := self._least_valuable(tree, max_bytes, taken, records=request.purge and records > 0):
            taken = (taken | chosen) & self._nodes.ids(tree)  # A record that had to stay may go with these.
            pruned = await self._collector.drop(tree, taken, request.purge, request.dry_run)
            total = Pruned(nodes=total.nodes + pruned.nodes, bytes_freed=total.bytes_freed + pruned.bytes_freed)
            if request.dry_run:
                break
        return total

    async def _reroot(self, tree: str, node: str, dry_run: bool) -> set[str]:
        header = self._nodes.header(node)
        header.require_ready()
        if header.tree != tree:
            raise InvalidRequest(f"node {node} is in another tree")
        if not dry_run:
            async with self._lineage.writing():
                self._lineage.trees.reroot(tree, node)
                self._lineage.events.add(tree, "reroot", node)
        return self._graph.subtree(node, along_links=True)

    def _best_paths(self, tree: str, count: int) -> set[str]:
        """The paths to the best nodes. A node on the path to a better one does not use up any of `count`."""
        ranked, kept = self._nodes.best_first(tree, self._lineage.trees.get(tree).best), set[str]()
        if not ranked:
            raise Conflict("no node has a reward, a value or an estimate yet, so none is the best")
        for node in ranked:
            if count and node not in kept:
                kept.update(self._graph.path(node))
                count -= 1
        return kept

    def _least_valuable(self, tree: str, max_bytes: int, taken: set[str], records: bool) -> set[str]:
        record = self._lineage.trees.get(tree)
        spared = {*self._collector.protected(tree), *self._context.in_flight, record.root, *taken}
        chosen, excess = set(), record.spent.bytes - max_bytes
        for node, stored in self._nodes.sizes_worst_first(tree, records).items():
            if excess > 0 and node not in spared:
                chosen.add(node)
                excess -= stored
        return chosen
