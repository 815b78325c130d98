"""The shape of a tree: its parents and children, and its links, which declare two nodes to be the same state."""

from collections.abc import Iterable
from itertools import pairwise

from treesearch.errors import Conflict, InvalidRequest
from treesearch.lineage.database import AMONG, Database, listed
from treesearch.lineage.events import EventLog
from treesearch.lineage.nodes import NodeHeader


class Graph:
    def __init__(self, db: Database, events: EventLog) -> None:
        self._db, self._events = db, events

    def path(self, node: str) -> list[str]:
        """From the tree's origin down to the node."""
        sql = """with recursive up(id, parent) as (
                select id, parent from nodes where id = ?
                union all select nodes.id, nodes.parent from nodes join up on nodes.id = up.parent)
            select id from up"""
        return self._db.values(sql, node)[::-1]

    def is_path(self, nodes: list[str]) -> bool:
        """Whether each step goes to a child or along a link."""
        rows = self._db.rows(f"select id, parent, link from nodes where id {AMONG}", listed(nodes))
        edges = {(row["parent"], row["id"]) for row in rows} | {(row["id"], row["link"]) for row in rows}
        return len(rows) == len(nodes) and edges.issuperset(pairwise(nodes))

    def subtree(self, node: str, along_links: bool = False) -> set[str]:
        sql = """with recursive down(id) as (
                values (?) union select nodes.id from nodes join down on nodes.parent = down.id
                union select link from nodes join down using (id) where ? and link is not null)
            select id from down"""
        return set(self._db.values(sql, node, along_links))

    def with_ancestors(self, nodes: Iterable[str], only_pruned: bool = False) -> set[str]:
        """With `only_pruned`, each way up ends below the first node that is ready."""
        sql = f"""with recursive up(id, parent) as (
                select id, parent from nodes where id {AMONG}
                union select nodes.id, nodes.parent from nodes join up on nodes.id = up.parent
                where not ? or nodes.state != 'ready')
            select id from up"""
        return set(self._db.values(sql, listed(nodes), only_pruned))

    def with_other_children(self, nodes: set[str]) -> set[str]:
        """Those of the nodes that have a child which is not one of them."""
        sql = f"select parent from nodes where parent {AMONG} and id not {AMONG}"
        return set(self._db.values(sql, *[listed(nodes)] * 2))

    def nearest_ready_below(self, nodes: Iterable[str], doomed: Iterable[str]) -> set[str]:
        """The first ready node on each way down, counting the `doomed` as pruned already."""
        sql = f"""with recursive down(id, ready) as (
                select value, false from json_each(?)
                union select nodes.id, nodes.state = 'ready' and nodes.id not {AMONG}
                from nodes join down on nodes.parent = down.id where not down.ready)
            select id from down where ready"""
        return set(self._db.values(sql, listed(nodes), listed(doomed)))

    def link(self, node: NodeHeader, target: NodeHeader) -> None:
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
