"""Deleting snapshots, trees and the blobs that they leave behind. `service/prune.py` chooses what a prune takes."""

import asyncio
import logging
from collections.abc import Callable, Collection

from storage.concurrency import uncancellable
from treesearch.context import Context
from treesearch.errors import Conflict, Damaged, NodePruned, NotFound, Unreachable
from treesearch.lineage import Lineage
from treesearch.lineage.bulk import batches
from treesearch.lineage.templates import HIDDEN
from treesearch.models.records import CheckReport, Problem, Pruned
from treesearch.replication.replicator import Replicator
from vmm.manifest import Manifest

log = logging.getLogger(__name__)


class Collector:
    """One deletion runs at a time, under `lock`. Expands go on meanwhile.

    A large tree is read in a thread and changed a batch at a time, so that the event loop is never held up for long.
    """

    def __init__(self, context: Context, lock: asyncio.Lock, replicator: Replicator | None) -> None:
        self._context, self._lineage, self._worker = context, context.lineage, context.worker
        self._nodes, self._bulk = context.lineage.nodes, context.lineage.bulk
        self.lock, self._replicator = lock, replicator

    def protected(self, tree: str) -> set[str]:
        """The nodes whose snapshots only the deletion of their tree can drop."""
        return self._nodes.protected(tree) | self._context.prune_protected.keys()

    async def drop(
        self, tree: str, chosen: set[str], purge: bool = False, dry_run: bool = False, spared: Collection[str] = ()
    ) -> Pruned:
        """Free the nodes' snapshots and, with `purge`, their records. The caller holds `lock`.

        Nodes that come to be protected or `spared` before their turn stay.
        """
        large, protected = self._bulk.is_large(tree), self.protected(tree)

        def plan(lineage: Lineage) -> tuple[dict[str, str], set[str]]:
            ready = lineage.nodes.ready_among(chosen) - protected
            return _states(lineage, ready), lineage.graph.with_ancestors(ready, only_pruned=True)

        def size_of_records(lineage: Lineage) -> int:
            return lineage.nodes.large.of_nodes(tree, _purgeable(lineage, tree, chosen, states))

        states, owners = await self._lineage.read(plan, large)
        if dry_run:
            records = await self._lineage.read(size_of_records, large) if purge else 0
            return Pruned(nodes=len(states), bytes_freed=records + await self._free(owners, set(states), large, True))
        self._lineage.make_room()
        doomed, counted, records = set[str](), 0, 0
        for batch in batches(states):
            async with self._lineage.writing():
                if due := self._nodes.ready_among(batch).difference(self.protected(tree), spared):
                    counted += self._nodes.drop_snapshots(tree, due)
            doomed |= due
            self._context.users.interrupt(due, NodePruned("the node was pruned while this work waited or ran"))
        if purge:
            for batch in batches(await self._lineage.read(lambda lineage: _purgeable(lineage, tree, chosen), large)):
                async with self._lineage.writing():
                    records += self._nodes.purge(tree, set(batch))
        await self._worker.vms.forget({states[node] for node in doomed})
        freed = await self._free(owners, doomed, large)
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
        """Free what nothing needs, here and in the repository, and compress the rest."""
        await self._free_images(everything=True)
        freed = await self.collect_here()
        await self._worker.blobs.compress()
        return freed + (await self._replicator.collect() if self._replicator else 0)

    async def collect_here(self) -> int:
        """Look at every blob, for what a crash or a removed template left behind."""

        def find(lineage: Lineage) -> tuple[list[Manifest], set[str]]:
            candidates = lineage.blobs.unowned(stored | lineage.blobs.all())
            nodes = lineage.nodes.manifests(lineage.nodes.ready() if candidates else [])
            return [*nodes.values(), *lineage.templates.manifests().values()], candidates

        async with self.lock:
            self._lineage.make_room()
            for tree in await self._lineage.read(lambda lineage: lineage.bulk.orphaned_trees()):
                await self._bulk.delete_orphans(tree)
            stored = await self._worker.blobs.digests()
            freed = await self._collect(*await self._with_current_roots(find, long=True))
            self._lineage.keep_room()
            return freed

    async def check(self) -> CheckReport:
        """It may take hours, so deletions go on. What they free is missed only by snapshots that have gone too."""

        def names(lineage: Lineage) -> dict[str, str]:
            templates = {each.id: f"template {each.name}" for each in lineage.templates.with_forms()}
            return {node: node for node in lineage.nodes.ready()} | templates

        nodes = await self._lineage.read(lambda lineage: lineage.nodes.manifests(lineage.nodes.ready()))
        templates = {each.id: each.manifest for each in self._lineage.templates.with_forms()}
        blobs, size, hit = await self._worker.blobs.check(nodes | templates)
        present = await self._lineage.read(names) if hit else {}
        problems = [
            Problem(message=message, nodes=still_hit)
            for message, owners in hit.items()
            if (still_hit := [present[owner] for owner in owners if owner in present])
        ]
        if self._replicator:
            await self._replicator.replenish()
        faults = await self._lineage.read(lambda lineage: lineage.problems())
        problems += [Problem(message=f"lineage database: {each}", nodes=[]) for each in faults]
        return CheckReport(nodes=len(nodes), blobs=blobs, bytes=size, problems=problems)

    async def _delete(self, tree: str) -> Pruned:
        def plan(lineage: Lineage) -> tuple[set[str], dict[str, str]]:
            return lineage.nodes.ids(tree), _states(lineage, lineage.nodes.ids(tree, only_ready=True))

        of_builds = self._lineage.trees.get(tree).name.startswith(HIDDEN)  # In any other, what protects is interrupted.
        if self._lineage.sandboxes.all(tree) or (of_builds and self._bulk.in_tree(tree, self._context.prune_protected)):
            raise Conflict(f"tree {tree} has sandboxes; delete them first")
        self._lineage.make_room()
        records = self._nodes.large.of_tree(tree)
        if large := self._bulk.is_large(tree):
            await self._bulk.orphan(tree)
        nodes, states = await self._lineage.read(plan, large)
        async with self._lineage.writing():
            self._lineage.trees.delete(tree)
            self._lineage.templates.drop_unused()
        self._context.users.interrupt(states, NotFound(f"tree {tree} was deleted while this work waited or ran"))
        await self._bulk.delete_orphans(tree)
        await self._worker.vms.forget(set(states.values()))
        return Pruned(nodes=len(states), bytes_freed=records + await self._free(nodes, set(states), large))

    async def _free(self, owners: set[str], doomed: set[str], large: bool, dry_run: bool = False) -> int:
        """Collect what `owners` stored.

        A node needs only what it stored and what its parent needs. So these blobs are of use to no one but the nearest
        ready nodes below whoever stored them, and templates made from nodes: the rest of the lineage is not walked.
        """

        def find(lineage: Lineage) -> tuple[list[Manifest], set[str]]:
            candidates = lineage.blobs.unowned(lineage.blobs.of(owners), doomed)
            survivors = lineage.graph.nearest_ready_below(lineage.blobs.owners(candidates), doomed)
            roots = lineage.nodes.manifests(survivors) | lineage.templates.manifests(only_derived=True)
            return list(roots.values()), candidates

        roots, candidates = await self._with_current_roots(find, large)
        try:
            freed = await self._collect(roots, candidates, dry_run)
        except (Damaged, Unreachable) as error:
            log.warning("Nothing was freed, since what a surviving node needs cannot be told: %s", error)
            return 0
        if not dry_run:
            self._lineage.keep_room()
        return freed

    async def _with_current_roots(
        self, find: Callable[[Lineage], tuple[list[Manifest], set[str]]], long: bool
    ) -> tuple[list[Manifest], set[str]]:
        """Roots and candidates. What was committed while they were read is a root too, so `_collect` them at once."""
        added = self._bulk.snapshots_from_now_on()
        roots, candidates = await self._lineage.read(find, long)
        return roots + added(), candidates

    async def _collect(self, roots: list[Manifest], candidates: set[str], dry_run: bool = False) -> int:
        freed, gone = await uncancellable(self._worker.blobs.collect(roots, candidates, dry_run))
        for batch in batches([] if dry_run else gone):
            async with self._lineage.writing():
                self._lineage.blobs.remove(batch)
        if not dry_run:
            await self._lineage.compactor.shrink()
        return freed

    async def _free_images(self, everything: bool) -> None:
        """Not at a prune or a sandbox's end: forks follow those, and moving an image is quicker than making one."""
        if base := self._lineage.templates.find("base"):
            await self._worker.vms.free_images(base.manifest, everything)


def _states(lineage: Lineage, nodes: set[str]) -> dict[str, str]:
    """By node, what the Worker knows its snapshot by."""
    return {node: manifest.state for node, manifest in lineage.nodes.manifests(nodes).items()}


def _purgeable(lineage: Lineage, tree: str, chosen: set[str], doomed: Collection[str] = ()) -> list[str]:
    """Children first. A record stays while another that stays descends from it, and the root's always does."""
    needed = lineage.graph.with_other_children(chosen) | lineage.nodes.ready_among(chosen).difference(doomed)
    return lineage.bulk.newest_first(chosen - lineage.graph.with_ancestors({*needed, lineage.trees.get(tree).root}))
