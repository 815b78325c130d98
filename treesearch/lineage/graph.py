"""Questions about the shape of a tree."""

from collections.abc import Iterable
from itertools import pairwise

from treesearch.lineage.database import AMONG, Database, listed


class Graph:
    def __init__(self, db: Database) -> None:
        self._db = db

    def path(self, node: str) -> list[str]:
        """From the tree's origin down to the node."""
        return self._db.values(
            """with recursive up(id, parent) as (
                select id, parent from nodes where id = ?
                union all select nodes.id, nodes.parent from nodes join up on nodes.id = up.parent)
            select id from up""",
            node,
        )[::-1]

    def is_path(self, nodes: list[str]) -> bool:
        """Whether each step goes to a child or along a link."""
        rows = self._db.rows(f"select id, parent, link from nodes where id {AMONG}", listed(nodes))
        edges = {(row["parent"], row["id"]) for row in rows} | {(row["id"], row["link"]) for row in rows}
        return len(rows) == len(nodes) and edges.issuperset(pairwise(nodes))

    def subtree(self, node: str) -> set[str]:
        sql = """with recursive down(id) as (
            values (?) union all select nodes.id from nodes join down on nodes.parent = down.id) select id from down"""
        return set(self._db.values(sql, node))

    def reachable(self, node: str) -> set[str]:
        """Its subtree, and whatever links lead to from there."""
        sql = """with recursive down(id) as (
                values (?) union select nodes.id from nodes join down on nodes.parent = down.id
                union select nodes.link from nodes join down on nodes.id = down.id where nodes.link is not null)
            select id from down"""
        return set(self._db.values(sql, node))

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
