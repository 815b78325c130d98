"""Long reads of the lineage, on connections of their own so that a thread can make them."""

import sqlite3
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from treesearch.errors import NotFound
from treesearch.lineage.nodes import JOINED, record_fields
from treesearch.models.records import NodeRecord, TreeRecord

_SELECT = "select * from copied join totals using (id)"


class ScoredNode(NodeRecord):
    leaves: int
    """Nodes without children, at or below this one."""
    outcomes: int
    """Nodes at or below this one that have a reward, and no descendant with one."""
    mean_reward: float | None
    """Of those outcomes."""


@contextmanager
def reading(data_dir: Path) -> Iterator[sqlite3.Connection]:
    """Sees the lineage as it was at its first query. What it writes goes to a file that vanishes with it."""
    with closing(sqlite3.connect("", uri=True, isolation_level=None, check_same_thread=False)) as db:
        db.row_factory = sqlite3.Row
        db.execute("attach ? as lineage", [f"{data_dir.as_uri()}/lineage.db?mode=ro"])
        db.execute("begin")
        yield db


class TreeCopy:
    """A tree's records at one moment.

    They are copied, since a slow download that held its read open would make the lineage's log grow without end.
    """

    def __init__(self, db: sqlite3.Connection, tree: TreeRecord) -> None:
        self.db, self.tree = db, tree
        db.execute(f"create table copied as select * from {JOINED} where tree = ?", [tree.id])
        db.execute("commit")
        db.execute("begin")
        db.execute("create unique index copied_by_id on copied (id)")
        db.execute("create index copied_by_seq on copied (seq)")
        db.execute("create index copied_by_parent on copied (parent, seq)")
        db.execute("create table totals (id text primary key, leaves, outcomes, mean_reward)")
        db.executemany("insert into totals values (?, ?, ?, ?)", self._totals())
        self.origin = self.node(tree.origin)

    def node(self, node: str) -> ScoredNode:
        if row := self.db.execute(f"{_SELECT} where id = ?", [node]).fetchone():
            return _record(row)
        raise NotFound(f"tree {self.tree.name!r} has no node {node!r}")

    def nodes(self) -> Iterator[ScoredNode]:
        """Oldest first."""
        return map(_record, self.db.execute(f"{_SELECT} order by seq"))

    def path(self, node: str) -> list[ScoredNode]:
        """From the origin down to the node."""
        path = [self.node(node)]
        while parent := path[-1].parent:
            path.append(self.node(parent))
        return path[::-1]

    def _totals(self) -> Iterator[tuple[str, int, int, float | None]]:
        below: defaultdict[str, list[Any]] = defaultdict(lambda: [0, 0, 0.0])
        for node, parent, reward in self.db.execute("select id, parent, reward from copied order by depth desc"):
            leaves, outcomes, total = below.pop(node, (1, 0, 0.0))
            if reward is not None and not outcomes:
                outcomes, total = 1, reward
            below[parent] = [a + b for a, b in zip(below[parent], (leaves, outcomes, total), strict=True)]
            yield node, leaves, outcomes, total / outcomes if outcomes else None


def outcome_rewards(db: sqlite3.Connection, tree: str) -> list[float]:
    sql = """with recursive above(id) as (
            select parent from nodes where tree = ?1 and reward is not null
            union select parent from nodes join above using (id))
        select reward from nodes where tree = ?1 and reward is not null
        and id not in (select id from above where id is not null)"""
    return [reward for (reward,) in db.execute(sql, [tree])]


def _record(row: sqlite3.Row) -> ScoredNode:
    return ScoredNode(**record_fields(dict(row)))
