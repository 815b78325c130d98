"""A project's trees as short rows, for the browser's lists. A page may hold tens of thousands."""

import json
from dataclasses import asdict

from treesearch.lineage.database import Database, Row
from treesearch.lineage.projects import AccessScope
from treesearch.lineage.templates import HIDDEN
from treesearch.lineage.trees import SELECT_TREES, tree_record
from treesearch.models.records import TreeRecord
from treesearch.models.runs import goal_of, not_started_in, result_of

_MAX_TEXT = 300
_RUNS = "(json_extract(tree_payloads.metadata, '$.run'), json_extract(tree_payloads.metadata, '$.not_started'))"
_CHOSEN = f"""trees.project = ?1 and trees.name not glob ?2 and coalesce(?3, trees.id) = trees.id
    and (?4 is null or ?4 in {_RUNS}) and (?5 is null or ?5 in {_RUNS})"""
_LATEST_VERSION = """select json_extract(metadata, '$.policy_version') from node_payloads
    where seq = (select max(seq) from nodes where tree = ?)"""
_EPISODES = """select count(*) as episodes, total(reward >= ?) as successes from nodes as leaf
    where tree = ? and reward is not null and parent is not null and terminal is not 'errored'
    and not exists (select 1 from nodes where parent = leaf.id)"""


class OverviewQueries:
    def __init__(self, db: Database) -> None:
        self._db = db

    def changed(self, scope: AccessScope, run: str | None, after: float) -> tuple[int, list[Row]]:
        """How many trees there are, and those that have changed since the time `after`."""
        db, given = self._db, (scope.project, f"{HIDDEN}*", scope.tree, scope.run, run)
        count = db.value(f"select count(*) from trees join tree_payloads on tree = id where {_CHOSEN}", *given)
        trees = map(tree_record, db.rows(f"{SELECT_TREES} where trees.updated >= ?6 and {_CHOSEN}", *given, after))
        return count, [_with_nodes(db, tree) for tree in trees]

    def run_names(self, scope: AccessScope) -> list[str]:
        sql = f"""select distinct json_extract(metadata, '$.run') from trees join tree_payloads on tree = id
            where {_CHOSEN} and json_type(metadata, '$.run') = 'text' order by 1"""
        return self._db.values(sql, scope.project, f"{HIDDEN}*", scope.tree, scope.run, None)


def row_of(tree: TreeRecord) -> Row:
    """All that its record alone tells."""
    row = tree.model_dump(include={"id", "name", "template", "runtime", "created", "updated", "best_reward"})
    row |= {"nodes": tree.spent.nodes + 1, "depth": tree.spent.depth, "bytes": tree.spent.bytes}
    if isinstance(run := tree.metadata.get("run"), str):
        result, said = result_of(tree), tree.metadata
        row |= {"run": run, "task": result.task, "cause": result.cause, "detail": result.detail[:_MAX_TEXT]}
        row |= {"tokens": result.tokens, "version": _plain(said.get("policy_version", said.get("step")))}
        row["mode"] = _plain(said.get("mode"))
    elif isinstance(run := tree.metadata.get("not_started"), str):
        failures = [asdict(it) | {"detail": it.detail[:_MAX_TEXT]} for it in not_started_in(tree)]
        row["not_started"] = {"run": run, "tasks": failures}
    return row


def _with_nodes(db: Database, tree: TreeRecord) -> Row:
    row = row_of(tree)
    nodes = db.value("select count(*) from nodes where tree = ?", tree.id)
    if purged := nodes != row["nodes"]:
        row |= {"nodes": nodes, "depth": db.value("select max(depth) from nodes where tree = ?", tree.id)}
    if "run" in row and row["version"] is None:
        row["version"] = _plain(db.value(_LATEST_VERSION, tree.id))
    if purged or row.get("version") is None:  # A purge tends to leave only the successes.
        return row
    return row | db.rows(_EPISODES, goal_of(tree), tree.id)[0]


def _plain(value: object) -> object:
    if value is None or type(value) in (int, float):
        return value
    return (value if isinstance(value, str) else json.dumps(value))[:_MAX_TEXT]
