"""Finding trees, whether this server has them or only the repository does."""

import asyncio
import logging
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from treesearch.context import Context
from treesearch.errors import Damaged, NotFound, Unreachable
from treesearch.lineage.changes import Changes
from treesearch.lineage.listing import Listing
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
            await self.fetch_named(project, name)
            return Listing(self._trees.get, [tree] if (tree := self._trees.named(project, name)) else [])
        try:
            elsewhere = await self._elsewhere(project, None)
        except Unreachable as error:
            if complete:
                raise
            log.warning("Only this server's trees are listed: %s", error)
            elsewhere = []
        stored = {record.id: record for record in elsewhere}
        changed = self._trees.last_changed(project) | {record.id: record.updated for record in elsewhere}
        return Listing(lambda id: stored.get(id) or self._trees.get(id), sorted(changed, key=lambda id: -changed[id]))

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
                with suppress(Unreachable, Damaged):  # The copy here is good, if perhaps not the latest.
                    await self._fetch(tree, saved.log, project, saved.log_name)
            return
        # An outage is an error here. Otherwise a new, empty tree would take the name of a stored one.
        for record in await self._elsewhere(project, name):
            if not self._trees.named(project, name):
                await self._fetch(record.id, record.id, project, name)

    async def _elsewhere(self, project: str, name: str | None) -> list[TreeRecord]:
        if not self._repository:
            return []
        try:
            await self._repository.connect()
        except RepositoryReadOnly:  # The location is empty, and may not be made a repository.
            return []
        records = await self._repository.call(self._repository.summaries, project, name)
        known = self._state.known()
        return [record for record in records if record.id not in known]

    async def _fetch(self, tree: str, log: str, project: str, name: str) -> None:
        if not (repository := self._repository):
            return
        await repository.connect()
        async with repository.opening:
            saved = self._state.find(tree)
            since = saved.entries if saved else 0
            if saved and not self._state.is_current(tree):
                return

            def read() -> dict[int, Changes]:
                if not repository.logs.reaches(log, since):
                    return {}
                with repository.claims.reading() as digests:
                    history = repository.history(log, since)
                    digests.update(*(entry.digests() for entry in history.values()))
                return history

            if history := await repository.call(read):
                async with self._deletion_lock, self._lineage.writing():
                    if not saved:
                        self._state.begin(tree, log, project, name)
                        taken = self._trees.named(project, name)
                        self._apply(tree, project, f"{name[:190]}~{log[:6]}" if taken else name, history)
                    elif self._state.find(tree) == saved and self._can_follow(tree, history):
                        self._apply(tree, project, self._trees.get(tree).name, history)

    def _can_follow(self, tree: str, history: dict[int, Changes]) -> bool:
        """Not if this copy has changes of its own, or if a node that is in use here was pruned there."""
        used = {sandbox.node for sandbox in self._lineage.sandboxes.all(tree)}
        used |= {*self._context.prune_protected, *self._context.in_flight}
        used &= self._lineage.nodes.ids(tree)
        for entry in history.values():
            gone = used if entry.template else {*entry.purged, *entry.nodes}
            if used & gone - entry.ready():
                return False
        return self._state.is_current(tree)

    def _apply(self, tree: str, project: str, name: str, history: dict[int, Changes]) -> None:
        for number, entry in history.items():
            self._state.apply(tree, project, name, number, entry)
        self._lineage.events.wake_all()
