"""The database's parts, put together."""

from pathlib import Path

from treesearch.lineage.blobs import Blobs
from treesearch.lineage.database import Database
from treesearch.lineage.events import Events
from treesearch.lineage.graph import Graph
from treesearch.lineage.nodes import Nodes
from treesearch.lineage.sandboxes import Sandboxes
from treesearch.lineage.templates import Templates
from treesearch.lineage.trees import Trees


class Lineage:
    """Reads are plain calls. Calls that change anything belong inside `async with lineage.writing()`."""

    def __init__(self, path: Path) -> None:
        self.db = db = Database(path)
        self.writing = db.writing
        self.events = Events(db)
        self.blobs = Blobs(db)
        self.graph = Graph(db)
        self.nodes = Nodes(db, self.events, self.blobs)
        self.templates = Templates(db, self.blobs)
        self.trees = Trees(db, self.nodes)
        self.sandboxes = Sandboxes(db)
