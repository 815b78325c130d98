"""Finding trees, whether this server has them or only the repository does."""

import asyncio
import logging
from collections.abc import Mapping
from typing import Any

from storage.concurrency import uncancellable
from treesearch.context import Context
from treesearch.errors import Damaged, NotFound, Unreachable
from treesearch.lineage.bulk import runs
from treesearch.lineage.changes import Changes
from treesearch.lineage.listing import Listing
from treesearch.lineage.replication import ReplicationRow
from treesearch.models.records import TreeRecord
from treesearch.replication.repository_client import RepositoryClient
from treesearch.worker.error_mapping import RepositoryReadOnly

log = logging.getLogger(__name__)


class TreeDirectory:
    def __init__(self, context: Context, repository: RepositoryClient | None, deletion_lock: asyncio.Lock) -> None:
        self._context, self._lineage, self._trees = context, context.lineage, context.lineage.trees
        self._repository, self._deletion_lock, self._state = repository, deletion_lock, context.lineage.replication

    async def trees(
        self, project: str, name: str | None = None, metadata: Mapping[str, Any] | None = None, complete: bool = False
    ) -> Listing[TreeRecord]:
        """Most recently active first: all of them, or those with that name and those entries in their metadata.

        During an outage they are only this server's, unless the list must be `complete`.
        """
        wanted = (metadata or {}).items()
        listed = await self._listed(project, name, complete)
        return await listed.where(lambda tree: wanted <= tree.metadata.items()) if wanted else listed

    async def _listed(self, project: str, name: str | None, complete: bool) -> Listing[TreeRecord]:
        if name is not None:
            if self._trees.find(project, name) == self._trees.named(project, name):  # The SDK tries an id as a name.
                await self.fetch_named(project, name)
            return Listing(self._trees.get, [tree] if (tree := self._trees.named(project, name)) else [])
        elsewhere = await (self._elsewhere(project, None) if complete else self.only_in_repository(project))
        stored = {record.id: record for record in elsewhere}
        changed = self._trees.last_changed(project) | {record.id: record.updated for record in elsewhere}
        return Listing(lambda id: stored.get(id) or self._trees.get(id), sorted(changed, key=lambda id: -changed[id]))

    async def only_in_repository(self, project: str) -> list[TreeRecord]:
        """There are none during an outage."""
        try:
            return await self._elsewhere(project, None, optional=True)
        except Unreachable as error:
            log.warning("Only this server's trees are listed: %s", error)
            return []

    async def resolve(self, project: str, id_or_name: str) -> str:
        """The id of a tree, which this server has by then."""
        if tree := self._trees.find(project, id_or_name):
            return tree
        for record in await self._elsewhere(project, None):
            if id_or_name in (record.id, record.name):
                await self._fetch(record.id, record.id, project, record.name)
                break
        if tree := self._trees.find(project, id_or_name):
            return tree
        raise NotFound(f"there is no tree {id_or_name!r}")

    async def fetch_named(self, project: str, name: str) -> None:
        """Bring the tree of that name here, or bring this server's copy up to date."""
        if tree := self._trees.named(project, name):
            if saved := self._state.find(tree):
                try:
                    await self._fetch(tree, saved.log, project, saved.log_name, optional=True)
                except (Unreachable, Damaged) as error:
                    log.warning("Tree %s is opened without what other servers may have added: %s", tree, error)
            return
        # An outage is an error here. Otherwise a new, empty tree would take the name of a stored one.
        for record in await self._elsewhere(project, name):
            if not self._trees.named(project, name):
                await self._fetch(record.id, record.id, project, name)

    async def _elsewhere(self, project: str, name: str | None, optional: bool = False) -> list[TreeRecord]:
        if not (repository := self._repository):
            return []

        async def summaries() -> list[TreeRecord]:
            await repository.connect()
            return await repository.call(repository.summaries, project, name, self._state.known())

        try:
            records, known = await repository.unless_silent(summaries, optional), self._state.known()
        except RepositoryReadOnly:  # The location is empty, and may not be made a repository.
            return []
        return [record for record in records if record.id not in known]

    async def _fetch(self, tree: str, log: str, project: str, name: str, optional: bool = False) -> None:
        if not (repository := self._repository):
            return

        async def fetch() -> None:
            async with repository.opening[tree]:
                saved = self._state.find(tree)
                if saved and not self._state.is_current(tree):
                    return
                await repository.connect()
                if history := await repository.call(repository.claimed_history, log, saved.entries if saved else 0):
                    async with self._deletion_lock:
                        await (self._follow(saved, history) if saved else self._add(tree, log, project, name, history))

        await repository.unless_silent(fetch, optional)

    async def _add(self, tree: str, log: str, project: str, name: str, history: dict[int, Changes]) -> None:
        try:
            rest, large_bytes = await self._lineage.bulk.preload(tree, project, list(history.values()))
            async with self._lineage.writing():
                name_here = f"{name[:190]}~{log[:6]}" if self._trees.named(project, name) else name
                self._lineage.bulk.finish(tree, project, name_here, rest, large_bytes)
                self._state.begin(tree, log, project, name)
                self._state.reach(tree, min(history), whole=True)
                self._state.reach(tree, max(history), whole=False)
        finally:
            await uncancellable(self._lineage.bulk.delete_orphans(tree))

    async def _follow(self, saved: ReplicationRow, history: dict[int, Changes]) -> None:
        tree, reached = saved.tree, (saved.log, saved.entries)
        for run in runs(history.items()):
            async with self._lineage.writing():
                now = self._state.find(tree)
                if not now or (now.log, now.entries) != reached or not self._can_follow(tree, dict(run)):
                    return
                name = self._trees.get(tree).name
                for number, entry in run:
                    self._state.apply(tree, saved.project, name, number, entry)
                self._lineage.events.wake_all()
            reached = saved.log, run[-1][0] + 1

    def _can_follow(self, tree: str, history: dict[int, Changes]) -> bool:
        """Not if this copy has changes of its own, or if a node that is in use here was pruned there."""
        used = {sandbox.node for sandbox in self._lineage.sandboxes.all(tree)}
        used |= self._lineage.bulk.in_tree(tree, {*self._context.prune_protected, *self._context.in_flight})
        for entry in history.values():
            gone = used if entry.template else {*entry.purged, *entry.nodes}
            if used & gone - entry.ready():
                return False
        return self._state.is_current(tree)
