"""The nodes that go when their sandbox does."""

from treesearch.lineage.database import Database
from treesearch.lineage.graph import Graph


class EphemeralNodes:
    """Only a tree that was made for a sandbox has any: its root, and what pauses, forks and snapshots captured."""

    def __init__(self, db: Database) -> None:
        self._db, self._graph = db, Graph(db)

    def add_root(self, node: str, tree: str, sandbox: str) -> None:
        self._db.insert("transients", node=node, tree=tree, sandbox=sandbox)

    def add(self, node: str, tree: str, sandbox: str) -> None:
        sql = "insert into transients select ?1, ?2, ?3 where exists (select 1 from transients where tree = ?2)"
        self._db.run(sql, node, tree, sandbox)

    def trees(self) -> list[str]:
        return self._db.values("select distinct tree from transients")

    def unneeded(self, tree: str, in_use: set[str]) -> set[str]:
        """Those of deleted sandboxes that lead to nothing anyone wants."""
        sql = """select nodes.id from transients join nodes on nodes.id = node
            where transients.tree = ?1 and sandbox not in (select id from sandboxes where tree = ?1)
            and not pinned and reward is null and node not in (select node from sandboxes where tree = ?1)
            and node not in (select node from snapshots where tree = ?1)"""
        free = set(self._db.values(sql, tree)) - in_use
        return free - self._graph.with_ancestors(self._graph.with_other_children(free))
