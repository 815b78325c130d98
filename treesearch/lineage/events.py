"""Each tree's log of what happened to it."""

import asyncio
import json
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from weakref import WeakValueDictionary

from treesearch.lineage.database import Database
from treesearch.models.records import Event

NewEvent = tuple[str, str | None, str]
"""Its type, its node and its data as JSON."""


class EventLog:
    def __init__(self, db: Database) -> None:
        self._db = db
        self._awaited: WeakValueDictionary[str, asyncio.Event] = WeakValueDictionary()

    def add(self, tree: str, type: str, node: str | None = None, /, **data: object) -> None:
        self.add_many(tree, [(type, node, json.dumps(data))])

    def add_many(self, tree: str, events: Iterable[NewEvent]) -> None:
        now = time.time()
        sql = "insert into events (tree, time, type, node, data) values (?, ?, ?, ?, ?)"
        self._db.run_many(sql, ((tree, now, *event) for event in events))
        self._db.update("trees", "id", tree, updated=now)
        if awaited := self._awaited.pop(tree, None):
            awaited.set()

    def latest(self, tree: str) -> int:
        """The cursor of the last. It moves whenever a node of the tree changes."""
        return int(self._db.value("select max(cursor) from events where tree = ?", tree) or 0)

    async def after(self, tree: str, cursor: int, limit: int, wait: float = 0) -> Iterator[Event]:
        """If there are none yet, waits up to `wait` seconds for one."""
        if wait and not self._db.value("select 1 from events where tree = ? and cursor > ? limit 1", tree, cursor):
            with suppress(TimeoutError):
                await asyncio.wait_for(self._awaited.setdefault(tree, asyncio.Event()).wait(), wait)
        sql = "select cursor from events where tree = ? and cursor > ? order by cursor limit ?"
        cursors = self._db.values(sql, tree, cursor, limit)
        await self._db.durable()  # Or a power cut could give a cursor that was handed out to another event.
        # Read as they are drawn, since one may name every node of the tree.
        rows = (self._db.row("select * from events where cursor = ?", each) for each in cursors)
        return (Event(**row | {"data": json.loads(row["data"])}) for row in rows if row)

    def wake_all(self) -> None:
        """Have all who wait in `after` return at once."""
        for awaited in list(self._awaited.values()):
            awaited.set()
