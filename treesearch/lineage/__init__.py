"""The lineage database: what every tree, node, sandbox and template is. It never touches a VM or a layer."""

from sqlite3 import Error as DatabaseError

from treesearch.lineage.database import new_id
from treesearch.lineage.lineage import Lineage

__all__ = ["DatabaseError", "Lineage", "new_id"]
