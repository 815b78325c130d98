"""Exporting by a named score in place of the reward."""

import sqlite3

from treesearch.errors import NotFound
from treesearch.lineage.backups import HISTORY, replay
from treesearch.lineage.database import AMONG, listed
from treesearch.lineage.tree_reader import TreeReader


def use_score(reader: TreeReader, name: str, group: list[str]) -> None:
    """Hide the lineage's `nodes` and `events` behind copies in which that score is the reward, for every format."""
    db, tree = reader.db, reader.tree
    db.execute(
        f"create table main.nodes as select * from lineage.nodes where tree {AMONG}", [listed([tree.id, *group])]
    )
    db.execute("create unique index main.nodes_by_id on nodes (id)")
    score = "(select value from node_payloads, json_each(scores) where seq = nodes.seq and json_each.key = ?1)"
    db.execute(f"update main.nodes set reward = {score}, estimate = {score}", [name])
    for each in (tree.id, *group):
        _require_score(db, name, each)

    rows = db.execute("select id, parent, reward from nodes where tree = ?", [tree.id]).fetchall()
    values = {node: reward for node, _, reward in rows if reward is not None}
    totals = replay(db.execute(HISTORY, [tree.id]), {node: parent for node, parent, _ in rows}, values)
    sql = "update main.nodes set visits = ?, total = ? where id = ?"
    db.executemany(sql, ((visits, total, node) for node, (visits, total) in totals.items()))
    db.execute(
        """create table main.events as
        select cursor, tree, time, type, node, json_remove(data, '$.reward', '$.visits', '$.total') as data
        from lineage.events where tree = ? and type != 'backup'""",
        [tree.id],
    )
    sql = "select id, reward from nodes where tree = ? order by reward desc nulls last, seq limit 1"
    best, reward = db.execute(sql, [tree.id]).fetchone()
    reader.tree = tree.model_copy(update={"best": best, "best_reward": reward})


def _require_score(db: sqlite3.Connection, name: str, tree: str) -> None:
    if not db.execute("select 1 from nodes where tree = ? and reward is not null", [tree]).fetchone():
        sql = (
            "select distinct json_each.key from nodes join node_payloads using (seq), json_each(scores) where tree = ?"
        )
        known = ", ".join(sorted({"reward", *(key for (key,) in db.execute(sql, [tree]))})[:20])
        [title] = db.execute("select name from trees where id = ?", [tree]).fetchone()
        raise NotFound(f"no node of tree {title!r} has the score {name!r}; regrade it, or choose among {known}")
