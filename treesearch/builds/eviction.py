"""The bound on templates that were made with `cached`, and on the steps that their builds leave."""

import logging
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial

from treesearch.collector import Collector
from treesearch.context import Context
from treesearch.errors import Conflict, NotFound, TreesearchError
from treesearch.lineage.templates import HIDDEN

log = logging.getLogger(__name__)

RESERVED_SECONDS = 300
"""How long a template is kept for a caller who has yet to make a tree of it."""


class Eviction:
    def __init__(self, context: Context, collector: Collector) -> None:
        self._context, self._lineage, self._db, self._collector = (
            context,
            context.lineage,
            context.lineage.db,
            collector,
        )
        self._most = context.settings.max_cached_templates
        self._building: Counter[str] = Counter()
        self._reserved: dict[str, list[float]] = {}
        """By name, when each waiting caller was given the template."""
        self._used: dict[str, float] = {}
        self._builds = 0
        self._versions: set[str] = set()
        """The ids of the cached templates that there have been since storage was last freed."""

    @asynccontextmanager
    async def admitting(self, name: str) -> AsyncIterator[None]:
        """Around a cached build. It makes room afterwards, also if the build fails, since that leaves steps too."""
        self._building[name] += 1
        self._builds += 1
        self._versions |= self._cached()
        try:
            yield
        except TreesearchError:
            await self._make_room()
            raise
        else:
            self._used[name] = time.time()
            await self._make_room()
            self._reserved.setdefault(name, []).append(time.monotonic())
        finally:
            self._building -= Counter([name])

    def used(self, name: str) -> None:
        """A tree was made of the template, which ends one caller's wait."""
        self._used[name] = time.time()
        del self._reserved.get(name, [])[:1]

    async def _make_room(self) -> None:
        try:
            async with self._lineage.writing():
                self._versions |= self._cached()
                for name in self._excess():
                    self._lineage.templates.retire(name)
            # Freeing reads the maps of all that stays, so it is done for several builds at a time.
            if self._builds >= self._most // 4:
                self._builds = 0
                await self._free()
        except TreesearchError as error:
            log.warning("The cache of templates could not be trimmed: %s", error)

    def _excess(self) -> list[str]:
        sql = """select name, max(created, coalesce((select max(updated) from trees where template = templates.id), 0))
            as used from templates where current and json_extract(metadata, '$.cached')"""
        self._used = {row["name"]: max(row["used"], self._used.get(row["name"], 0)) for row in self._db.rows(sql)}
        since = time.monotonic() - RESERVED_SECONDS
        self._reserved = {
            name: recent for name, times in self._reserved.items() if (recent := [at for at in times if at > since])
        }
        free = sorted(self._used.keys() - self._reserved.keys() - self._building.keys(), key=self._used.__getitem__)
        return free[: max(len(self._used) - self._most, 0)]

    async def _free(self) -> None:
        sql = """select trees.id, not current and json_extract(metadata, '$.cached') as of_dropped
            from trees join templates on templates.id = trees.template where trees.name glob ?"""
        for row in self._db.rows(sql, f"{HIDDEN}*"):
            with suppress(Conflict, NotFound):  # A build is using the tree, or a prune has taken it.
                if row["of_dropped"]:
                    await self._collector.delete_tree(row["id"])
                else:
                    await self._collector.purge(row["id"], partial(self._spare_steps, row["id"]))
        # A collection reads the maps of every node, and frees nothing of a dropped template while a tree stands on it.
        if self._versions - (remaining := self._cached()):
            self._versions = remaining
            await self._collector.collect_here()

    def _cached(self) -> set[str]:
        return set(self._db.values("select id from templates where json_extract(metadata, '$.cached')"))

    def _spare_steps(self, tree: str) -> set[str]:
        """Those of cached builds that no template was made through, but for the newest, which a retry may want."""
        sql = """select id, tree, json_extract(metadata, '$.cached') as cached from nodes join node_payloads using (seq)
            where tree in (select id from trees where name glob ?) order by seq desc"""
        steps = self._db.rows(sql, f"{HIDDEN}*")
        wanted = self._db.values("select value from templates, json_each(metadata, '$.steps') where current")
        wanted += [*self._context.prune_protected, *(step["id"] for step in steps if not step["cached"])]
        needed = self._lineage.graph.with_ancestors(wanted)
        spare = [step for step in steps if step["id"] not in needed]
        newest = self._lineage.graph.with_ancestors(step["id"] for step in spare[: self._most])
        return {step["id"] for step in spare if step["tree"] == tree} - newest
