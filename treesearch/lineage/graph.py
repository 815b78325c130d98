"""Questions about the shape of a tree."""

from collections.abc import Iterable

import networkx as nx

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

    def leading_to(self, nodes: Iterable[str]) -> "nx.DiGraph[str]":
        """The part of the DAG, links included, from which these nodes can be reached."""
        sql = f"""with recursive up(source, target) as (
                select id, null from nodes where id {AMONG}
                union select nodes.parent, nodes.id from nodes join up on nodes.id = up.source where parent is not null
                union select nodes.id, nodes.link from nodes join up on nodes.link = up.source)
            select source, target from up"""
        graph: nx.DiGraph[str] = nx.DiGraph()
        for row in self._db.rows(sql, listed(nodes)):
            graph.add_node(row["source"])
            if row["target"]:
                graph.add_edge(row["source"], row["target"])
        return graph

    def connected(self, one: str, other: str) -> bool:
        """Whether either node can be reached from the other."""
        graph = self.leading_to([one, other])
        return bool(nx.has_path(graph, one, other) or nx.has_path(graph, other, one))
