"""Deleting snapshots, trees and the blobs that they leave behind. `service/prune.py` chooses what a prune takes."""

import asyncio
import logging
from collections.abc import Callable

from storage.concurrency import uncancellable
from treesearch.context import Context
from treesearch.errors import Conflict, Damaged, NodePruned, NotFound, Unreachable
from treesearch.lineage.templates import HIDDEN
from treesearch.models.records import CheckReport, Problem, Pruned
from treesearch.replication.replicator import Replicator

log = logging.getLogger(__name__)


class Collector:
    """One deletion runs at a time, under `lock`. Expands go on meanwhile."""

    def __init__(self, context: Context, lock: asyncio.Lock, replicator: Replicator | None) -> None:
        self._context, self._lineage, self._worker = context, context.lineage, context.worker
        self._nodes, self._graph = context.lineage.nodes, context.lineage.graph
        self.lock, self._replicator = lock, replicator

    def protected(self, tree: str) -> set[str]:
        """The nodes whose snapshots only the deletion of their tree can drop."""
        return self._nodes.protected(tree) | self._context.prune_protected.keys()

    async def drop(self, tree: str, chosen: set[str], purge: bool = False, dry_run: bool = False) -> Pruned:
        """Free the nodes' snapshots and, with `purge`, their records. The caller holds `lock`."""
        doomed = self._nodes.ready_among(chosen) - self.protected(tree)
        owners = self._graph.with_ancestors(doomed, only_pruned=True)
        if dry_run:
            records = self._nodes.large.of_nodes(tree, self._purgeable(tree, chosen, doomed)) if purge else 0
            return Pruned(nodes=len(doomed), bytes_freed=records + await self._free(owners, doomed, dry_run=True))
        manifests = self._nodes.manifests(doomed)
        self._lineage.make_room()
        async with self._lineage.writing():
            counted = self._nodes.drop_snapshots(tree, doomed) if doomed else 0
            records = self._nodes.purge(tree, self._purgeable(tree, chosen, doomed)) if purge else 0
        self._context.users.interrupt(doomed, NodePruned("the node was pruned while this work waited or ran"))
        await self._worker.vms.forget({manifest.state for manifest in manifests.values()})
        freed = await self._free(owners, doomed)
        if freed != counted and not self._replicator:  # With a repository, what this host frees says little.
            async with self._lineage.writing():
                self._lineage.trees.add_bytes(tree, counted - freed)
        return Pruned(nodes=len(doomed), bytes_freed=records + freed)

    async def delete_tree(self, name: str) -> Pruned:
        """Its records too, and its pinned nodes."""
        async with self.lock:
            deleted = await uncancellable(self._delete(self._lineage.trees.resolve(name)))
        await self._free_images(everything=self._lineage.trees.is_empty())
        return deleted

    async def purge(self, tree: str, choose: Callable[[], set[str]]) -> None:
        """Remove the nodes that `choose` names once the lock is held, and the tree if that is all of them."""
        async with self.lock:
            if chosen := choose():
                whole = self._lineage.trees.get(tree).origin in chosen
                await (self._delete(tree) if whole else self.drop(tree, chosen, purge=True))

    async def collect(self) -> int:
        """Free what nothing needs, here and in the repository."""
        await self._free_images(everything=True)
        return await self.collect_here() + (await self._replicator.collect() if self._replicator else 0)

    async def collect_here(self) -> int:
        """Look at every blob, for what a crash or a removed template left behind."""
        async with self.lock:
            candidates = self._lineage.blobs.unowned(await self._worker.blobs.digests() | self._lineage.blobs.all())
            nodes = self._nodes.manifests(self._nodes.ready() if candidates else [])
            roots = [*nodes.values(), *self._lineage.templates.manifests().values()]
            freed, gone = await uncancellable(self._worker.blobs.collect(roots, candidates))
            async with self._lineage.writing():
                self._lineage.blobs.remove(gone)
            await self._lineage.compactor.shrink()
            return freed

    async def check(self) -> CheckReport:
        async with self.lock:
            nodes = self._nodes.manifests(self._nodes.ready())
            templates = {f"template {each.name}": each.manifest for each in self._lineage.templates.current()}
            blobs, size, hit = await self._worker.blobs.check(nodes | templates)
        if self._replicator:
            await self._replicator.replenish()
        problems = [Problem(message=message, nodes=owners) for message, owners in hit.items()]
        problems += [Problem(message=f"lineage database: {each}", nodes=[]) for each in self._lineage.problems()]
        return CheckReport(nodes=len(nodes), blobs=blobs, bytes=size, problems=problems)

    async def _delete(self, tree: str) -> Pruned:
        nodes = self._nodes.ids(tree)
        of_builds = self._lineage.trees.get(tree).name.startswith(HIDDEN)  # In any other, what protects is interrupted.
        if self._lineage.sandboxes.all(tree) or (of_builds and nodes & self._context.prune_protected.keys()):
            raise Conflict(f"tree {tree} has sandboxes; delete them first")
        doomed = self._nodes.ready_among(nodes)
        manifests = self._nodes.manifests(doomed)
        self._lineage.make_room()
        async with self._lineage.writing():
            records = self._nodes.large.of_tree(tree)
            self._lineage.trees.delete(tree)
            self._lineage.templates.drop_unused()
        self._context.users.interrupt(doomed, NotFound(f"tree {tree} was deleted while this work waited or ran"))
        await self._worker.vms.forget({manifest.state for manifest in manifests.values()})
        return Pruned(nodes=len(doomed), bytes_freed=records + await self._free(nodes, doomed))

    async def _free(self, owners: set[str], doomed: set[str], dry_run: bool = False) -> int:
        """Collect what `owners` stored.

        A node needs only what it stored and what its parent needs. So these blobs are of use to no one but the nearest
        ready nodes below whoever stored them, and templates made from nodes: the rest of the lineage is not walked.
        """
        blobs = self._lineage.blobs
        candidates = blobs.unowned(blobs.of(owners), doomed)
        survivors = self._graph.nearest_ready_below(blobs.owners(candidates), doomed)
        roots = self._nodes.manifests(survivors) | self._lineage.templates.manifests(only_derived=True)
        try:
            freed, gone = await self._worker.blobs.collect(list(roots.values()), candidates, dry_run)
        except (Damaged, Unreachable) as error:
            log.warning("Nothing was freed, since what a surviving node needs cannot be told: %s", error)
            return 0
        if not dry_run:
            async with self._lineage.writing():
                blobs.remove(gone)
            await self._lineage.compactor.shrink()
            self._lineage.keep_room()
        return freed

    async def _free_images(self, everything: bool) -> None:
        """Not at a prune or a sandbox's end: forks follow those, and moving an image is quicker than making one."""
        if base := self._lineage.templates.find("base"):
            await self._worker.vms.free_images(base.manifest, everything)

    def _purgeable(self, tree: str, chosen: set[str], doomed: set[str]) -> set[str]:
        """A record stays while another that stays descends from it, and the root's always does."""
        needed = self._graph.with_other_children(chosen) | self._nodes.ready_among(chosen) - doomed
        return chosen - self._graph.with_ancestors({*needed, self._lineage.trees.get(tree).root})
