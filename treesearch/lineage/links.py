"""Links, which declare that two nodes are the same state."""

from treesearch.errors import Conflict, InvalidRequest
from treesearch.lineage.database import Database
from treesearch.lineage.events import EventLog
from treesearch.lineage.nodes import NodeHeader


class LinkTable:
    def __init__(self, db: Database, events: EventLog) -> None:
        self._db, self._events = db, events

    def add(self, node: NodeHeader, target: NodeHeader) -> None:
        if node.tree != target.tree:
            raise InvalidRequest(f"nodes {node.id} and {target.id} are in different trees")
        linked = self._db.value("select link from nodes where id = ?", node.id)
        if linked == target.id:
            return
        if linked:
            raise Conflict(f"node {node.id} is already linked to {linked}")
        if self._connected(node.id, target.id):
            raise Conflict(f"linking {node.id} to {target.id} would close a cycle, since one leads to the other")
        self._db.update("nodes", "id", node.id, link=target.id)
        self._events.add(node.tree, "link", node.id, to=target.id)

    def claim_state_key(self, node: NodeHeader, key: str) -> str:
        """The node that stands for that state, which is this one if it is the first to claim the key."""
        if first := self._db.value("select id from nodes where tree = ? and state_key = ?", node.tree, key):
            return str(first)
        if self._db.value("select state_key from nodes where id = ?", node.id):
            raise Conflict(f"node {node.id} already stands for another key; link to it by its id")
        self._db.update("nodes", "id", node.id, state_key=key)
        return node.id

    def _connected(self, one: str, other: str) -> bool:
        """Whether either node can be reached from the other, by children and links."""
        sql = """with recursive up(id) as (
                values (?) union select parent from nodes join up using (id) where parent is not null
                union select nodes.id from nodes join up on nodes.link = up.id)
            select 1 from up where id = ?"""
        return bool(self._db.value(sql, one, other) or self._db.value(sql, other, one))
