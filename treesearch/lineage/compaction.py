"""Giving the room of deleted rows back to the disk, which SQLite by itself keeps for later rows."""

import asyncio
import logging
import shutil
import sqlite3
from pathlib import Path

from treesearch.errors import NoSpace
from treesearch.lineage.database import Database

log = logging.getLogger(__name__)

_MIN_FREE_BYTES = 256 << 10
"""Less than this is not worth a sync."""
_PAGES_AT_ONCE = 512
_QUICK_REWRITE = 32 << 20
_PAUSE_SECONDS, _MAX_PAUSES = 0.1, 100


class Compactor:
    def __init__(self, db: Database, path: Path) -> None:
        self._db, self._folder = db, path.parent

    def prepare(self, most: float = float("inf")) -> bool:
        """Whether the file can shrink. One begun in format 1 is first rewritten, given room and at `most` bytes."""
        if self._db.value("pragma auto_vacuum"):
            return True
        used = self._bytes("page_count") - self._bytes("freelist_count")
        if used > most or 3 * used > shutil.disk_usage(self._folder).free:  # It takes a copy, and another in the log.
            return False
        try:
            self._db.run("pragma auto_vacuum = incremental")
            self._db.run("vacuum")
        except sqlite3.OperationalError as error:
            log.warning("The database cannot shrink until it has been rewritten, which failed: %s", error)
            return False
        self._empty_log()
        return True

    async def shrink(self) -> None:
        """A few pages at a time. What a full disk or a long read keeps it from is left to the next call."""
        if self._bytes("freelist_count") < _MIN_FREE_BYTES or not self.prepare(_QUICK_REWRITE):
            return
        try:
            while await self._log_emptied() and (free := self._db.value("pragma freelist_count")):
                async with self._db.writing():
                    for _ in range(min(free, _PAGES_AT_ONCE)):  # Python steps a statement without columns only once.
                        self._db.run("pragma incremental_vacuum(1)")
        except (NoSpace, sqlite3.OperationalError) as error:
            log.warning("The database did not shrink: %s", error)

    async def _log_emptied(self) -> bool:
        for _ in range(_MAX_PAUSES):
            if self._empty_log():
                return True
            await asyncio.sleep(_PAUSE_SECONDS)
        return False

    def _empty_log(self) -> bool:
        """This is what cuts both files short. It fails while a thread reads, for which the loop must not wait."""
        patience = self._db.value("pragma busy_timeout")
        self._db.run("pragma busy_timeout = 0")
        try:
            return not self._db.value("pragma wal_checkpoint(truncate)")
        finally:
            self._db.run(f"pragma busy_timeout = {patience}")

    def _bytes(self, pages: str) -> int:
        return int(self._db.value(f"pragma {pages}") * self._db.value("pragma page_size"))
