"""The SQLite file: its version, its transactions and when they are durable."""

import asyncio
import json
import logging
import os
import secrets
import shutil
import sqlite3
import sys
from collections.abc import AsyncIterator, Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from functools import wraps
from importlib.resources import files
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from storage.concurrency import in_thread
from storage.store import sync
from treesearch.errors import Damaged, Incompatible, NoSpace

# Where pandas is installed, sqlite-utils imports it for one column type, which costs more than the rest of a start.
sys.modules.setdefault("pandas", None)  # type: ignore[arg-type]
import sqlite_utils  # noqa: E402

if sys.modules["pandas"] is None:
    del sys.modules["pandas"]

FORMAT = 2
"""Raised, with a migration, whenever a data directory changes in a way that an older release would misread."""

Row = dict[str, Any]
T = TypeVar("T")
Table = TypeVar("Table")
log = logging.getLogger(__name__)

_DAMAGE = sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB
_PERHAPS_FULL = sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN
_MAX_ANSWERS = 512


class Database:
    _commits = 0
    """On all the connections of this process, the only one that has the data directory."""

    def __init__(self, path: Path, second: bool = False) -> None:
        """A `second` connection, beside the one that this process has, leaves the data directory to that one."""
        self._path, self._log = path, path.with_name(f"{path.name}-wal")
        self._committed = self._durable = 0
        self._syncing = asyncio.Lock()
        self._answers: dict[Hashable, Any] = {}
        self._answers_version = 0, 0
        with self._translating():
            self._db = sqlite_utils.Database(path, execute_plugins=False)
            try:
                self._prepare(path)
            except BaseException:
                self.close()
                raise
        if not second:
            sync(path.parent)

    def _prepare(self, path: Path) -> None:
        found = self.value("pragma user_version")
        if path.stat().st_size % self.value("pragma page_size") and not self._log_has_pages():
            raise damaged(path, "it is cut short")  # SQLite would read the rest of that page as zeros.
        if found > FORMAT:
            raise Incompatible(f"{path} has format {found}, and this release reads up to {FORMAT}; upgrade treesearch")
        if not found:
            self.run("pragma auto_vacuum = incremental")  # It takes only before the file's first page is written.
        self._db.enable_wal()
        self._db.executescript("pragma synchronous = normal; pragma cache_size = -32768")
        # Debian's SQLite would write zeros over all that is deleted, and any leaves the log as long as it ever was.
        self._db.executescript("pragma secure_delete = off; pragma journal_size_limit = 8388608")
        if not found:
            # By name, which puts the triggers of saving.sql after the tables that they watch.
            parts = sorted(files(__package__).joinpath("schema").iterdir(), key=str)
            schema = "".join(part.read_text() for part in parts)
            self._db.executescript(f"begin; {schema}; pragma user_version = {FORMAT}; commit")
        for format in range(found + 1, FORMAT + 1) if found else ():
            migration = files(__package__).joinpath(f"migrations/{format}.sql").read_text()
            self._db.executescript(f"begin; {migration}; pragma user_version = {format}; commit")
        self.run("pragma foreign_keys = on")  # Only now, or replacing a table would delete all that refers to it.

    def _log_has_pages(self) -> bool:
        """Then a page that a full disk has cut short is still whole there."""
        return self._log.exists() and self._log.stat().st_size > 0

    @contextmanager
    def _translating(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:
            self._raise(error)

    def _raise(self, error: sqlite3.DatabaseError) -> NoReturn:
        if (code := getattr(error, "sqlite_errorcode", 0) & 0xFF) in _DAMAGE:
            raise damaged(self._path, str(error)) from error
        no_room = code in _PERHAPS_FULL and shutil.disk_usage(self._path.parent).free < 1 << 20
        if code == sqlite3.SQLITE_FULL or no_room:
            raise NoSpace("the server's disk is full; prune some nodes or make room") from error
        raise error

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Never await inside it. Whoever tells of its changes must first wait until they are `durable`."""
        with self._translating(), self._db.atomic():
            yield
        self._committed += 1
        Database._commits += 1

    @asynccontextmanager
    async def writing(self) -> AsyncIterator[None]:
        """One transaction, durable on exit. Never await inside it.

        SQLite would sync its log on the event loop, once per commit. Here a thread does, once for all who wait.
        """
        with self.transaction():
            yield
        await self.durable()

    async def durable(self) -> None:
        """Wait until all that can be read would survive a power cut."""
        wanted = self._committed
        async with self._syncing:
            if self._durable < wanted:
                reached = self._committed
                try:
                    await in_thread(sync, self._log)
                except OSError as error:  # Rows that can be read may now be lost. Only a restart can tell which.
                    log.critical("Stopping, since %s cannot be synced: %s", self._log, error)
                    os._exit(1)
                self._durable = reached

    def problems(self) -> list[str]:
        return [verdict for verdict in self.values("pragma quick_check") if verdict != "ok"]

    def run(self, sql: str, *parameters: object) -> int:
        return self._db.execute(sql, parameters).rowcount

    def run_many(self, sql: str, rows: Iterable[Sequence[object]]) -> None:
        self._db.conn.executemany(sql, rows)

    def each(self, sql: str, *parameters: object) -> Iterator[Row]:
        """One row in memory at a time. Never await between two."""
        with self._translating():
            cursor = self._db.execute(sql, parameters)
            names = [column[0] for column in cursor.description]
            yield from (dict(zip(names, row, strict=True)) for row in cursor)

    def rows(self, sql: str, *parameters: object) -> list[Row]:
        try:
            cursor = self._db.execute(sql, parameters)
            names = [column[0] for column in cursor.description]
            return [dict(zip(names, row, strict=True)) for row in cursor]
        except sqlite3.DatabaseError as error:
            self._raise(error)

    def row(self, sql: str, *parameters: object) -> Row | None:
        return next(iter(self.rows(sql, *parameters)), None)

    def values(self, sql: str, *parameters: object) -> list[Any]:
        try:
            return [row[0] for row in self._db.execute(sql, parameters)]
        except sqlite3.DatabaseError as error:
            self._raise(error)

    def value(self, sql: str, *parameters: object) -> Any:
        return next(iter(self.values(sql, *parameters)), None)

    def answers(self) -> dict[Hashable, Any]:
        """Where `remembered` reads are kept. It is empty again after any change."""
        if (connection := self._db.conn).in_transaction:  # It may yet be rolled back.
            return {}
        version = connection.total_changes, Database._commits
        if version != self._answers_version or len(self._answers) >= _MAX_ANSWERS:
            self._answers, self._answers_version = {}, version
        return self._answers

    def insert(self, table: str, **row: object) -> int:
        """Written out, since `Table.insert` looks at the schema on every call."""
        sql = f"insert into {table} ({', '.join(row)}) values ({', '.join('?' * len(row))})"
        return self._db.execute(sql, tuple(row.values())).lastrowid or 0

    def update(self, table: str, where: str, identifier: object, /, **changes: object) -> None:
        if changes:
            assignments = ", ".join(f"{name} = ?" for name in changes)
            self.run(f"update {table} set {assignments} where {where} = ?", *changes.values(), identifier)

    def close(self) -> None:
        self._db.close()


AMONG = "in (select value from json_each(?))"
"""A test against a list of any length, whose parameter `listed` makes."""


def remembered(read: Callable[[Table, str], T]) -> Callable[[Table, str], T]:
    """For a small read that every step repeats. Until a row changes, callers share one answer, so never alter it."""

    @wraps(read)
    def wrapper(table: Any, subject: str) -> T:
        answers: dict[Hashable, T] = table._db.answers()
        if (key := (read, subject)) not in answers:
            answers[key] = read(table, subject)
        return answers[key]

    return wrapper


def damaged(path: Path, problem: str) -> Damaged:
    return Damaged(
        f"{path} is damaged: {problem}. No layer has been removed. Put a backup of it in its place, or rebuild it with "
        "the `.recover` command of sqlite3. To start afresh, move the data directory away or give another --data-dir"
    )


def listed(values: Iterable[str]) -> str:
    return json.dumps(list(values))


def new_id() -> str:
    return secrets.token_hex(8)
