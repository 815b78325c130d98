"""Each tree's log of what happened to it."""

import asyncio
import json
import time
from collections.abc import Iterator
from contextlib import suppress
from weakref import WeakValueDictionary

from treesearch.lineage.database import Database
from treesearch.models.records import Event


class EventLog:
    def __init__(self, db: Database) -> None:
        self._db = db
        self._awaited: WeakValueDictionary[str, asyncio.Event] = WeakValueDictionary()

    def add(self, tree: str, type: str, node: str | None = None, /, **data: object) -> None:
        now = time.time()
        self._db.insert("events", tree=tree, time=now, type=type, node=node, data=json.dumps(data))
        self._db.update("trees", "id", tree, updated=now)
        if awaited := self._awaited.pop(tree, None):
            awaited.set()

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
