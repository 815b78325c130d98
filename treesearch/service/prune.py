"""prune: choose the snapshots to free. The `Collector` gives their bytes back before the reply."""

from collections.abc import Callable

from storage.concurrency import uncancellable
from treesearch.collector import Collector
from treesearch.context import Context
from treesearch.errors import Conflict, InvalidRequest
from treesearch.lineage import Lineage
from treesearch.models.records import Pruned
from treesearch.models.requests import Prune, PruneNode, PruneTree


class Pruner:
    def __init__(self, context: Context, collector: Collector) -> None:
        self._context, self._lineage, self._collector = context, context.lineage, collector

    async def prune_node(self, node: str, request: PruneNode) -> Pruned:
        async with self._collector.lock:
            tree = self._lineage.nodes.header(node).tree
            chosen = (
                await self._choose(tree, lambda lineage: lineage.graph.subtree(node)) if request.subtree else {node}
            )
            if request.only is not None:
                taken = chosen if request.purge else await self._ready(tree, chosen)
                if others := taken.difference(request.only, self._collector.protected(tree)):
                    raise Conflict(f"this prune would take {len(others)} that `only` leaves out, such as {min(others)}")
                chosen &= set(request.only)  # Or one that is unpinned meanwhile would go too.
            return await self._drop(tree, chosen, request)

    async def prunable(self, node: str) -> set[str]:
        tree = self._lineage.nodes.header(node).tree
        chosen = await self._choose(tree, lambda lineage: lineage.graph.subtree(node))
        return await self._ready(tree, chosen) - self._collector.protected(tree)

    async def prune_tree(self, name: str, request: PruneTree) -> Pruned:
        def others(lineage: Lineage) -> set[str]:
            if request.reroot is not None:
                kept = lineage.graph.subtree(request.reroot, along_links=True)
            else:
                kept = _best_paths(lineage, tree, request.keep_best or 0)
            return lineage.nodes.ids(tree, only_ready=not request.purge) - kept

        async with self._collector.lock:
            tree = self._lineage.trees.resolve(name)
            if request.max_bytes is not None:
                return await uncancellable(self._fit(tree, request.max_bytes, request))
            if request.reroot is not None:
                await self._reroot(tree, request.reroot, request.dry_run)
            return await self._drop(tree, await self._choose(tree, others), request)

    async def _choose(self, tree: str, choose: Callable[[Lineage], set[str]]) -> set[str]:
        return await self._lineage.read(choose, self._lineage.bulk.is_large(tree))

    async def _ready(self, tree: str, nodes: set[str]) -> set[str]:
        return await self._choose(tree, lambda lineage: lineage.nodes.ready_among(nodes))

    async def _drop(self, tree: str, chosen: set[str], request: Prune) -> Pruned:
        return await uncancellable(self._collector.drop(tree, chosen, request.purge, request.dry_run))

    async def _fit(self, tree: str, max_bytes: int, request: Prune) -> Pruned:
        """A dropped snapshot's bytes stay while descendants need them, so it may take several rounds."""
        total, taken, records = Pruned(nodes=0, bytes_freed=0), set[str](), self._lineage.nodes.large.of_tree(tree)
        if records >= max_bytes and not request.purge:  # Even with no snapshot left, the tree would not fit.
            max_bytes += records

        def more(lineage: Lineage) -> set[str]:
            chosen = _least_valuable(lineage, tree, max_bytes, spared | taken, request.purge and records > 0)
            return chosen and (taken | chosen) & lineage.nodes.ids(tree)  # A record that had to stay may go with these.

        while True:
            spared = {*self._collector.protected(tree), *self._context.in_flight}
            if not (taken := await self._choose(tree, more)):
                break
            pruned = await self._collector.drop(tree, taken, request.purge, request.dry_run, self._context.in_flight)
            total = Pruned(nodes=total.nodes + pruned.nodes, bytes_freed=total.bytes_freed + pruned.bytes_freed)
            if request.dry_run:
                break
        return total

    async def _reroot(self, tree: str, node: str, dry_run: bool) -> None:
        header = self._lineage.nodes.header(node)
        header.require_ready()
        if header.tree != tree:
            raise InvalidRequest(f"node {node} is in another tree")
        if not dry_run:
            async with self._lineage.writing():
                self._lineage.trees.reroot(tree, node)
                self._lineage.events.add(tree, "reroot", node)


def _best_paths(lineage: Lineage, tree: str, count: int) -> set[str]:
    """The paths to the best nodes. A node on the path to a better one does not use up any of `count`."""
    ranked, kept = lineage.nodes.best_first(tree, lineage.trees.get(tree).best), set[str]()
    if not ranked:
        raise Conflict("no node has a reward, a value or an estimate yet, so none is the best")
    for node in ranked:
        if count and node not in kept:
            kept.update(lineage.graph.path(node))
            count -= 1
    return kept


def _least_valuable(lineage: Lineage, tree: str, max_bytes: int, spared: set[str], records: bool) -> set[str]:
    record = lineage.trees.get(tree)
    chosen, excess = set(), record.spent.bytes - max_bytes
    for node, stored in lineage.nodes.sizes_worst_first(tree, records).items():
        if excess > 0 and node not in spared and node != record.root:
            chosen.add(node)
            excess -= stored
    return chosen
