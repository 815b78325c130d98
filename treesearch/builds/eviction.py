"""The bound on a project's templates that were made with `cached`, and on the steps that their builds leave."""

import logging
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial

from treesearch.collector import Collector
from treesearch.context import Context, counting
from treesearch.errors import Conflict, NotFound, TreesearchError

log = logging.getLogger(__name__)

RESERVED_SECONDS = 300
"""How long a template is kept for a caller who has yet to make a tree of it."""


class CacheEviction:
    def __init__(self, context: Context, collector: Collector, project: str) -> None:
        self._context, self._lineage, self._collector = context, context.lineage, collector
        self._project, self._table = project, context.lineage.build_cache(project)
        self._most = context.settings.max_cached_templates
        self._building: Counter[str] = Counter()
        self._reserved: dict[str, list[float]] = {}
        """By name, when each waiting caller was given the template."""
        self._used: dict[str, float] = {}
        self._builds = 0
        self._versions: set[str] = set()
        """The ids of the cached templates that there have been since storage was last freed."""

    @asynccontextmanager
    async def building(self, name: str) -> AsyncIterator[None]:
        """Around a cached build. It makes room afterwards, also if the build fails, since that leaves steps too."""
        self._builds += 1
        self._versions |= self._table.versions()
        with counting(self._building, name):
            try:
                yield
            except TreesearchError:
                await self._make_room()
                raise
            self._used[name] = time.time()
            await self._make_room()
            self._reserved.setdefault(name, []).append(time.monotonic())

    def mark_used(self, name: str) -> None:
        """A tree was made of the template, which ends one caller's wait."""
        self._used[name] = time.time()
        del self._reserved.get(name, [])[:1]

    async def _make_room(self) -> None:
        try:
            async with self._lineage.writing():
                self._versions |= self._table.versions()
                for name in self._excess():
                    self._lineage.templates.retire(name, self._project)
            # Freeing reads the maps of all that stays, so it is done for several builds at a time.
            if self._builds >= self._most // 4:
                self._builds = 0
                await self._free()
        except TreesearchError as error:
            log.warning("The cache of templates could not be trimmed: %s", error)

    def _excess(self) -> list[str]:
        self._used = {name: max(used, self._used.get(name, 0)) for name, used in self._table.last_used().items()}
        since = time.monotonic() - RESERVED_SECONDS
        self._reserved = {
            name: recent for name, times in self._reserved.items() if (recent := [at for at in times if at > since])
        }
        free = sorted(self._used.keys() - self._reserved.keys() - self._building.keys(), key=self._used.__getitem__)
        return free[: max(len(self._used) - self._most, 0)]

    async def _free(self) -> None:
        for tree, orphaned in self._table.trees().items():
            with suppress(Conflict, NotFound):  # A build is using the tree, or a prune has taken it.
                if orphaned:
                    await self._collector.delete_tree(tree)
                else:
                    await self._collector.purge(tree, partial(self._unneeded_steps, tree))
        # A collection reads the maps of every node, and frees nothing of a dropped template while a tree uses it.
        if self._versions - (remaining := self._table.versions()):
            self._versions = remaining
            await self._collector.collect_here()

    def _unneeded_steps(self, tree: str) -> set[str]:
        """Those of cached builds that no template was made through, but for the newest, which a retry may want."""
        steps, wanted = self._table.steps(), self._table.steps_of_templates()
        wanted += [*self._context.prune_protected, *(step["id"] for step in steps if not step["cached"])]
        needed = self._lineage.graph.with_ancestors(wanted)
        unneeded = [step for step in steps if step["id"] not in needed]
        newest = self._lineage.graph.with_ancestors(step["id"] for step in unneeded[: self._most])
        return {step["id"] for step in unneeded if step["tree"] == tree} - newest
