"""Long reads of the lineage, on connections of their own so that a thread can make them."""

import json
import sqlite3
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from treesearch.errors import NotFound
from treesearch.lineage.database import AMONG, Row, listed
from treesearch.lineage.large_values import FIELDS, whole
from treesearch.lineage.nodes import SELECT_REQUEST, WHOLE, record_fields, whole_row
from treesearch.lineage.requests import RequestDeltas
from treesearch.lineage.scores import HISTORY, replay
from treesearch.lineage.trees import SELECT_TREES, tree_record
from treesearch.models.records import NodeRecord, TreeRecord

_SELECT = "select * from copied cross join totals using (id)"
_WITH_ANCESTORS = """with recursive up(id) as (
        select value from json_each(?) union select parent from lineage.nodes join up using (id))
    select id from up where id is not null"""
_PATH_BYTES = 8 << 20


class ScoredNode(NodeRecord):
    leaves: int
    """Nodes without children, at or below this one."""
    outcomes: int
    """Nodes at or below this one that have a reward, and no descendant with one."""
    mean_reward: float | None
    """Of those outcomes."""


@dataclass
class TreeReader:
    """Sees the lineage as it was when it opened. What it writes goes to a file that vanishes with it."""

    db: sqlite3.Connection
    tree: TreeRecord

    @classmethod
    @contextmanager
    def open(cls, database: Path, tree: TreeRecord) -> Iterator[Self]:
        with closing(sqlite3.connect("", uri=True, isolation_level=None, check_same_thread=False)) as db:
            db.row_factory = sqlite3.Row
            db.execute("attach ? as lineage", [f"{database.as_uri()}?mode=ro"])
            db.execute("begin")
            if not (row := db.execute(f"{SELECT_TREES} where trees.id = ?", [tree.id]).fetchone()):
                raise NotFound(f"there is no tree {tree.name!r}")
            yield cls(db, tree_record(dict(row)))

    def outcome_rewards(self, tree: str) -> list[float]:
        sql = """with recursive above(id) as (
                select parent from nodes where tree = ?1 and reward is not null
                union select parent from nodes join above using (id))
            select reward from nodes where tree = ?1 and reward is not null
            and id not in (select id from above where id is not null)"""
        return [reward for (reward,) in self.db.execute(sql, [tree])]

    def rows_where(self, may_match: Callable[[str], bool]) -> Iterator[Row]:
        """Oldest first. The test gets the JSON of a node's action, observation and metadata, as they are stored."""
        requests = RequestDeltas(lambda node: self.db.execute(SELECT_REQUEST, [node]).fetchone())
        for found in self.db.execute(f"select {WHOLE} where tree = ? order by seq", [self.tree.id]):
            if may_match("".join(whole(found).values())):
                yield whole_row(dict(found), requests)

    def copy_events(self) -> Iterator[Row]:
        """They are copied at once, and may be read after a `TreeCopy` is made."""
        sql = "create table history as select time, type, node, data from events where tree = ? order by cursor"
        self.db.execute(sql, [self.tree.id])

        def events() -> Iterator[Row]:
            for event in self.db.execute("select * from history"):
                yield {**event, "data": json.loads(event["data"])}

        return events()

    def choose(self, end: str | None, score: str | None, group: list[str]) -> None:
        """Hide the lineage's `nodes` and `events` behind copies, so that every format sees only what was chosen.

        With `end`, the tree is only the path to that node. With `score`, that is the reward here and in the `group`.
        """
        db, tree = self.db, self.tree
        if end and not db.execute("select 1 from nodes where id = ? and tree = ?", [end, tree.id]).fetchone():
            raise NotFound(f"tree {tree.name!r} has no node {end!r}")
        where, among = f"tree {AMONG}", [tree.id, *group]
        if end:  # By another score, the path's values come from backups that began anywhere.
            backups = db.execute(HISTORY, [tree.id]) if score else ()
            where, among = f"id in ({_WITH_ANCESTORS})", [end, *{backup["node"] for backup in backups}]
        db.execute(f"create table main.nodes as select * from lineage.nodes where {where}", [listed(among)])
        db.execute("create unique index main.nodes_by_id on nodes (id)")
        if score:
            self._use_score(score, group)
        if end:
            db.execute(f"delete from main.nodes where id not in ({_WITH_ANCESTORS})", [listed([end])])
            db.execute("update main.nodes set link = null")  # None joins two nodes of one path.
        sql = """create table main.events as
            select cursor, tree, time, type, node, json_remove(data, '$.reward', '$.visits', '$.total') as data
            from lineage.events where tree = ? and type != 'backup'"""
        db.execute(sql, [None if end else tree.id])
        sql = "select id, reward from nodes where tree = ? and reward is not null order by reward desc, seq limit 1"
        best, reward = db.execute(sql, [tree.id]).fetchone() or (None, None)
        root = tree.root if db.execute("select 1 from nodes where id = ?", [tree.root]).fetchone() else tree.origin
        self.tree = tree.model_copy(update={"best": best, "best_reward": reward, "root": root})

    def _use_score(self, name: str, group: list[str]) -> None:
        db, tree = self.db, self.tree.id
        score = "(select value from node_payloads, json_each(scores) where seq = nodes.seq and json_each.key = ?1)"
        db.execute(f"update main.nodes set reward = {score}, estimate = {score}", [name])
        for each in (tree, *group):
            self._require_score(name, each)
        rows = db.execute("select id, parent, reward from nodes where tree = ?", [tree]).fetchall()
        values = {node: reward for node, _, reward in rows if reward is not None}
        totals = replay(db.execute(HISTORY, [tree]), {node: parent for node, parent, _ in rows}, values)
        sql = "update main.nodes set visits = ?, total = ? where id = ?"
        db.executemany(sql, ((visits, total, node) for node, (visits, total) in totals.items()))

    def _require_score(self, name: str, tree: str) -> None:
        if self.db.execute("select 1 from nodes where tree = ? and reward is not null", [tree]).fetchone():
            return
        sql = """select distinct json_each.key from lineage.nodes join node_payloads using (seq), json_each(scores)
            where tree = ?"""
        if name not in (names := {key for (key,) in self.db.execute(sql, [tree])}):  # It may be off the chosen path.
            known = ", ".join(sorted({"reward", *names})[:20])
            [title] = self.db.execute("select name from trees where id = ?", [tree]).fetchone()
            raise NotFound(f"no node of tree {title!r} has the score {name!r}; regrade it, or choose among {known}")


class NodePath(Sequence[ScoredNode]):
    """From the origin down to a node. Those that it has no room for are read again each time."""

    def __init__(self, read: Callable[[str], Row], end: str) -> None:
        self._read, self._nodes = read, list[ScoredNode | str]()
        node, room = end, _PATH_BYTES
        while node:
            row = read(node)
            room -= sum(len(row[field]) for field in FIELDS)
            self._nodes.append(_record(row) if room > 0 else node)
            node = row["parent"]
        self._nodes.reverse()

    def __len__(self) -> int:
        return len(self._nodes)

    def __getitem__(self, at: int) -> ScoredNode:  # type: ignore[override]
        return _record(self._read(node)) if isinstance(node := self._nodes[at], str) else node


class TreeCopy:
    """A tree's records at one moment.

    They are copied, since a slow download that held its read open would make the lineage's log grow without end.
    Making the copy ends that read, so it is the last use of the reader.
    """

    def __init__(self, reader: TreeReader) -> None:
        self._db, self.tree = db, tree = reader.db, reader.tree
        db.execute(f"create table copied as select {WHOLE} where tree = ?", [tree.id])
        db.execute("commit")
        db.execute("begin")
        db.execute("create unique index copied_by_id on copied (id)")
        db.execute("create index copied_by_seq on copied (seq)")
        db.execute("create index copied_by_parent on copied (parent, seq)")
        db.execute("create table totals (id text primary key, leaves, outcomes, mean_reward)")
        db.executemany("insert into totals values (?, ?, ?, ?)", self._totals())
        sql = "select parent, observation, packed_observation from copied where id = ?"
        self._requests = RequestDeltas(lambda node: db.execute(sql, [node]).fetchone())
        self.origin = self.node(tree.origin)

    def node(self, node: str) -> ScoredNode:
        return _record(self._row(node))

    def nodes(self) -> Iterator[ScoredNode]:
        """Oldest first."""
        return map(_record, map(self._whole, self._db.execute(f"{_SELECT} order by seq")))

    def path(self, node: str) -> NodePath:
        return NodePath(self._row, node)

    def leaves(self) -> Iterator[str]:
        sql = "select id from copied where id not in (select parent from copied where parent is not null) order by seq"
        return (leaf for (leaf,) in self._db.execute(sql))

    def edges(self) -> Iterator[tuple[str, str, str]]:
        """The source, the target and the kind of each."""
        yield from self._db.execute("select parent, id, 'child' from copied where parent is not null order by seq")
        yield from self._db.execute("select id, link, 'link' from copied where link is not null order by seq")

    def ranked_siblings(self) -> Iterator[tuple[str, Iterator[tuple[str, float]]]]:
        """Each parent of several scored actions, with those children and their mean rewards, best first."""
        scored = "from copied join totals using (id) where mean_reward is not null and action != 'null'"
        scored += " and json_extract(metadata, '$.ending') is not 'truncated'"  # Half a reply is neither good nor bad.
        children = f"select id, mean_reward {scored} and parent = ? order by 2 desc, seq"
        parents = f"select parent {scored} group by parent having count(*) > 1 order by min(seq)"
        return ((parent, self._db.execute(children, [parent])) for (parent,) in self._db.execute(parents))

    def _row(self, node: str) -> Row:
        if row := self._db.execute(f"{_SELECT} where id = ?", [node]).fetchone():
            return self._whole(row)
        raise NotFound(f"there is no tree {self.tree.name!r}")  # It was deleted just before it was copied.

    def _whole(self, found: sqlite3.Row) -> Row:
        return whole_row(dict(found), self._requests)

    def _totals(self) -> Iterator[tuple[str, int, int, float | None]]:
        below: defaultdict[str, list[Any]] = defaultdict(lambda: [0, 0, 0.0])
        for node, parent, reward in self._db.execute("select id, parent, reward from copied order by depth desc"):
            leaves, outcomes, total = below.pop(node, (1, 0, 0.0))
            if reward is not None and not outcomes:
                outcomes, total = 1, reward
            below[parent] = [a + b for a, b in zip(below[parent], (leaves, outcomes, total), strict=True)]
            yield node, leaves, outcomes, total / outcomes if outcomes else None


def _record(row: Row) -> ScoredNode:
    return ScoredNode(**record_fields(row))
