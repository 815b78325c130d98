"""The nodes that go when their sandbox does."""

from treesearch.lineage.database import AMONG, Database, listed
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

    def leftovers(self, tree: str, busy: set[str]) -> dict[str, str | None]:
        """Those of deleted sandboxes that lead to nothing anyone wants, each with its parent."""
        sql = """select nodes.id, parent from transients join nodes on nodes.id = node
            where transients.tree = ?1 and sandbox not in (select id from sandboxes where tree = ?1)
            and not pinned and reward is null and node not in (select node from sandboxes where tree = ?1)
            and node not in (select node from snapshots where tree = ?1)"""
        free = {row["id"]: row["parent"] for row in self._db.rows(sql, tree) if row["id"] not in busy}
        forks = self._db.values(
            f"select parent from nodes where parent {AMONG} and id not {AMONG}", *[listed(free)] * 2
        )
        wanted = self._graph.with_ancestors(forks)
        return {node: parent for node, parent in free.items() if node not in wanted}
