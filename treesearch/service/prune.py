"""prune: free snapshots, and give their bytes back before replying."""

import asyncio
import logging
from collections.abc import Callable

from storage.concurrency import uncancellable
from treesearch.context import Context
from treesearch.errors import Conflict, Damaged, InvalidRequest, Unreachable
from treesearch.lineage.database import AMONG, listed
from treesearch.models.records import CheckReport, Problem, Pruned
from treesearch.models.requests import Prune, PruneNode, PruneTree
from treesearch.replication.replicator import Replicator

log = logging.getLogger(__name__)

_WORTH = "coalesce(reward, total / nullif(visits, 0), estimate)"
"""How the policies rank nodes. Those with none of the three come last."""


class Pruner:
    """One prune or collection runs at a time. Expands go on meanwhile."""

    def __init__(self, context: Context, lock: asyncio.Lock, replication: Replicator | None) -> None:
        self._context, self._lineage, self._worker = context, context.lineage, context.worker
        self._db, self._graph = context.lineage.db, context.lineage.graph
        self._lock, self._replication = lock, replication

    async def prune_node(self, node: str, request: PruneNode) -> Pruned:
        async with self._lock:
            tree = self._lineage.nodes.header(node).tree
            return await uncancellable(
                self._prune(tree, self._graph.subtree(node) if request.subtree else {node}, request)
            )

    async def prune_tree(self, name: str, request: PruneTree) -> Pruned:
        async with self._lock:
            tree = self._lineage.trees.resolve(name)
            if request.max_bytes is not None:
                return await uncancellable(self._fit(tree, request.max_bytes, request))
            if request.reroot is not None:
                kept = await self._reroot(tree, request.reroot, request.dry_run)
            else:
                kept = self._best_paths(tree, request.keep_best or 0)
            return await uncancellable(
                self._prune(tree, self._everything(tree, only_ready=not request.purge) - kept, request)
            )

    async def delete_tree(self, name: str) -> Pruned:
        """Its records too, and its pinned nodes."""
        async with self._lock:
            return await uncancellable(self._delete(self._lineage.trees.resolve(name)))

    async def purge(self, tree: str, choose: Callable[[], set[str]]) -> None:
        """Remove the nodes that are unwanted when the turn comes, and the tree if that is all of them."""
        async with self._lock:
            if chosen := choose():
                whole = self._lineage.trees.get(tree).origin in chosen
                await (self._delete(tree) if whole else self._prune(tree, chosen, Prune(purge=True)))

    async def collect(self) -> int:
        """Free what nothing needs, here and in the repository."""
        return await self.collect_here() + (await self._replication.collect() if self._replication else 0)

    async def collect_here(self) -> int:
        """Look at every blob, for what a crash or a removed template left behind."""
        async with self._lock:
            candidates = self._lineage.blobs.unowned(await self._worker.digests() | self._lineage.blobs.all())
            nodes = self._lineage.nodes.manifests(self._lineage.nodes.ready() if candidates else [])
            roots = [*nodes.values(), *self._lineage.templates.manifests().values()]
            freed, gone = await uncancellable(self._worker.collect(roots, candidates))
            async with self._lineage.writing():
                self._lineage.blobs.remove(gone)
            return freed

    async def check(self) -> CheckReport:
        async with self._lock:
            nodes = self._lineage.nodes.manifests(self._lineage.nodes.ready())
            templates = {f"template {each.name}": each.manifest for each in self._lineage.templates.current()}
            blobs, size, hit = await self._worker.check(nodes | templates)
        if self._replication:
            await self._replication.replenish()
        problems = [Problem(message=message, nodes=owners) for message, owners in hit.items()]
        verdicts = self._db.values("pragma quick_check")
        problems += [Problem(message=f"lineage database: {each}", nodes=[]) for each in verdicts if each != "ok"]
        return CheckReport(nodes=len(nodes), blobs=blobs, bytes=size, problems=problems)

    async def _delete(self, tree: str) -> Pruned:
        nodes = self._everything(tree)
        if self._lineage.sandboxes.all(tree) or nodes & self._context.prune_protected.keys():
            raise Conflict(f"tree {tree} has sandboxes; delete them first")
        doomed = self._ready(nodes)
        manifests = self._lineage.nodes.manifests(doomed)
        self._db.make_room()
        async with self._lineage.writing():
            self._lineage.trees.delete(tree)
            self._lineage.templates.drop_unused()
        await self._worker.forget({manifest.state for manifest in manifests.values()})
        return Pruned(nodes=len(doomed), bytes_freed=await self._free(nodes, doomed))

    async def _fit(self, tree: str, max_bytes: int, request: Prune) -> Pruned:
        """A dropped snapshot's bytes stay while descendants need them, so it may take several rounds."""
        total = Pruned(nodes=0, bytes_freed=0)
        while chosen := self._least_valuable(tree, max_bytes):
            pruned = await self._prune(tree, chosen, request)
            total = Pruned(nodes=total.nodes + pruned.nodes, bytes_freed=total.bytes_freed + pruned.bytes_freed)
            if request.dry_run or not pruned.nodes:
                break
        return total

    async def _prune(self, tree: str, chosen: set[str], request: Prune) -> Pruned:
        doomed = self._ready(chosen) - self._kept(tree)
        owners = self._graph.with_ancestors(doomed, only_pruned=True)
        if request.dry_run:
            return Pruned(nodes=len(doomed), bytes_freed=await self._free(owners, doomed, dry_run=True))
        manifests = self._lineage.nodes.manifests(doomed)
        self._db.make_room()
        async with self._lineage.writing():
            counted = self._lineage.nodes.drop_snapshots(tree, doomed) if doomed else 0
            if request.purge:
                self._lineage.nodes.purge(tree, self._purgeable(tree, chosen))
        await self._worker.forget({manifest.state for manifest in manifests.values()})
        freed = await self._free(owners, doomed)
        if freed != counted and not self._replication:  # With a repository, what this host frees says little.
            async with self._lineage.writing():
                self._lineage.trees.add_bytes(tree, counted - freed)
        return Pruned(nodes=len(doomed), bytes_freed=freed)

    async def _free(self, owners: set[str], doomed: set[str], dry_run: bool = False) -> int:
        """Collect what `owners` stored.

        A node needs only what it stored and what its parent needs. So these blobs are of use to no one but the nearest
        ready nodes below whoever stored them, and templates made from nodes: the rest of the lineage is not walked.
        """
        blobs = self._lineage.blobs
        candidates = blobs.unowned(blobs.of(owners), doomed)
        heirs = self._graph.nearest_ready_below(blobs.owners(candidates), doomed)
        roots = self._lineage.nodes.manifests(heirs) | self._lineage.templates.manifests(only_derived=True)
        try:
            freed, gone = await self._worker.collect(list(roots.values()), candidates, dry_run)
        except (Damaged, Unreachable) as error:
            log.warning("Nothing was freed, since what a surviving node needs cannot be told: %s", error)
            return 0
        if not dry_run:
            async with self._lineage.writing():
                blobs.remove(gone)
            self._db.keep_room()
        return freed

    def _everything(self, tree: str, only_ready: bool = False) -> set[str]:
        return set(
            self._db.values("select id from nodes where tree = ? and (state = 'ready' or not ?)", tree, only_ready)
        )

    def _ready(self, nodes: set[str]) -> set[str]:
        return set(self._db.values(f"select id from nodes where id {AMONG} and state = 'ready'", listed(nodes)))

    def _kept(self, tree: str) -> set[str]:
        sql = "select id from nodes where tree = ?1 and pinned union select node from sandboxes where tree = ?1"
        named = self._db.values("select node from snapshots where tree = ?", tree)
        return {*self._db.values(sql, tree), *named, *self._context.prune_protected}

    def _purgeable(self, tree: str, chosen: set[str]) -> set[str]:
        """A record stays while another that stays descends from it, and the root's always does."""
        parents = self._db.values(
            f"select parent from nodes where parent {AMONG} and id not {AMONG}", *[listed(chosen)] * 2
        )
        return chosen - self._graph.with_ancestors({*parents, *self._ready(chosen), self._lineage.trees.get(tree).root})

    async def _reroot(self, tree: str, node: str, dry_run: bool) -> set[str]:
        place = self._lineage.nodes.header(node)
        place.require_ready()
        if place.tree != tree:
            raise InvalidRequest(f"node {node} is in another tree")
        if not dry_run:
            async with self._lineage.writing():
                self._lineage.trees.reroot(tree, node)
                self._lineage.events.add(tree, "reroot", node)
        return self._graph.reachable(node)

    def _best_paths(self, tree: str, count: int) -> set[str]:
        """The ways to the best nodes, where a node on the way to a better one takes no place of its own."""
        sql = f"select id from nodes where tree = ? and state = 'ready' and {_WORTH} is not null"
        sql += f" order by {_WORTH} desc, id is ? desc, depth desc, seq"  # Among equals, the tree's `best` comes first.
        ranked, kept = self._db.values(sql, tree, self._lineage.trees.get(tree).best), set[str]()
        if not ranked:
            raise Conflict("no node has a reward, a value or an estimate yet, so none is the best")
        for node in ranked:
            if count and node not in kept:
                kept.update(self._graph.path(node))
                count -= 1
        return kept

    def _least_valuable(self, tree: str, max_bytes: int) -> set[str]:
        record = self._lineage.trees.get(tree)
        spared, excess = {*self._kept(tree), *self._context.in_flight, record.root}, record.spent.bytes - max_bytes
        sql = f"select id, stored from nodes where tree = ? and state = 'ready' order by {_WORTH}, visits, seq"
        chosen = set()
        for row in self._db.rows(sql, tree):
            if excess > 0 and row["id"] not in spared:
                chosen.add(row["id"])
                excess -= row["stored"]
        return chosen
