"""The lineage database: what every tree, node, sandbox and template is. It never touches a VM or a layer."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, closing
from functools import partial
from pathlib import Path
from sqlite3 import Error as DatabaseError
from typing import TypeVar

from storage.concurrency import in_thread
from treesearch.errors import NoSpace
from treesearch.lineage import compatibility
from treesearch.lineage.blobs import BlobTable
from treesearch.lineage.build_cache import BuildCacheTable
from treesearch.lineage.bulk import BulkRows
from treesearch.lineage.compaction import Compactor
from treesearch.lineage.database import Database, damaged, new_id
from treesearch.lineage.events import EventLog
from treesearch.lineage.graph import Graph
from treesearch.lineage.nodes import NodeTable
from treesearch.lineage.overview import OverviewQueries
from treesearch.lineage.projects import KeyTable, ProjectTable
from treesearch.lineage.replication import ReplicationState
from treesearch.lineage.reserve import Reserve
from treesearch.lineage.sandboxes import SandboxTable
from treesearch.lineage.scores import ScoreTable
from treesearch.lineage.templates import TemplateTable
from treesearch.lineage.trees import TreeTable
from treesearch.lineage.usage import UsageQueries

__all__ = ["DatabaseError", "Lineage", "new_id"]

T = TypeVar("T")

_SMALLEST = 512
"""A database has at least one page."""


class Lineage:
    """Reads are plain calls. Calls that change anything belong inside `async with lineage.writing()`."""

    def __init__(self, path: Path, second: bool = False) -> None:
        self.path = path
        reserve = Reserve(path.with_name("reserve"))
        self.make_room, self.keep_room = reserve.release, reserve.keep
        self.db = db = Database(path, second) if second else self._open()
        self.writing, self.durable, self.close = db.writing, db.durable, db.close
        self.transaction, self.problems = db.transaction, db.problems
        self.stored_snapshots = partial(compatibility.stored, db)
        self.projects, self.keys = ProjectTable(db), KeyTable(db)
        self.usage, self.overview = UsageQueries(db), OverviewQueries(db)
        self.compactor = Compactor(db, path)
        self.events = EventLog(db)
        self.blobs = BlobTable(db)
        self.replication = ReplicationState(db)
        self.bulk = BulkRows(db, path)
        self.graph = Graph(db, self.events)
        self.nodes = NodeTable(db, self.events, self.blobs)
        self.templates = TemplateTable(db, self.blobs)
        self.trees = TreeTable(db, self.nodes)
        self.scores = ScoreTable(db, self.events)
        self.build_cache = partial(BuildCacheTable, db)
        self.sandboxes = SandboxTable(db, self.graph)

    async def read(self, function: Callable[["Lineage"], T], long: bool = True) -> T:
        """A `long` read runs in a thread, on a lineage of its own that stays as it was at its first query."""

        def read() -> T:
            with closing(Lineage(self.path, second=True)) as lineage:
                lineage.db.run("begin")
                return function(lineage)

        return await in_thread(read) if long else function(self)

    @asynccontextmanager
    async def deleting(self) -> AsyncIterator[None]:
        """`writing`, for what must commit before it frees anything, and so must work on a full disk."""
        self.make_room()
        try:
            async with self.writing():
                yield
        finally:
            self.keep_room()

    def _open(self) -> Database:
        path = self.path
        # SQLite takes such a file for a new database, in which every layer would be garbage.
        if (not path.exists() or path.stat().st_size < _SMALLEST) and any(path.parent.glob("store/blobs/*")):
            raise damaged(path, "it is missing or empty, though the store beside it has layers")
        self.make_room()
        try:
            db = Database(path)
        except NoSpace as error:  # Nothing can be pruned until it opens.
            raise NoSpace(f"{path} cannot be opened, since its disk is full; free a few MiB there") from error
        self.keep_room()
        return db
