"""The lineage database: what every tree, node, sandbox and template is. It never touches a VM or a layer."""

from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from sqlite3 import Error as DatabaseError
from typing import TypeVar

from storage.concurrency import in_thread
from treesearch.lineage import compatibility
from treesearch.lineage.blobs import BlobTable
from treesearch.lineage.build_cache import BuildCacheTable
from treesearch.lineage.bulk import BulkRows
from treesearch.lineage.compaction import Compactor
from treesearch.lineage.database import Database, new_id
from treesearch.lineage.events import EventLog
from treesearch.lineage.graph import Graph
from treesearch.lineage.nodes import NodeTable
from treesearch.lineage.projects import KeyTable, ProjectTable
from treesearch.lineage.replication import ReplicationState
from treesearch.lineage.sandboxes import SandboxTable
from treesearch.lineage.scores import ScoreTable
from treesearch.lineage.templates import TemplateTable
from treesearch.lineage.trees import TreeTable
from treesearch.lineage.usage import UsageReader

__all__ = ["DatabaseError", "Lineage", "new_id"]

T = TypeVar("T")


class Lineage:
    """Reads are plain calls. Calls that change anything belong inside `async with lineage.writing()`."""

    def __init__(self, path: Path, second: bool = False) -> None:
        self.path = path
        self.db = db = Database(path, second)
        self.writing, self.durable, self.close = db.writing, db.durable, db.close
        self.make_room, self.keep_room, self.problems = db.make_room, db.keep_room, db.problems
        self.stored_snapshots = partial(compatibility.stored, db)
        self.projects, self.keys = ProjectTable(db), KeyTable(db)
        self.usage = UsageReader(path)
        self.compactor = Compactor(db, path)
        self.events = EventLog(db)
        self.blobs = BlobTable(db)
        self.replication = ReplicationState(db, path)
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
