"""Replacing one score throughout a tree, along with all that was worked out from it."""

import json

from treesearch.errors import InvalidRequest
from treesearch.lineage.backups import HISTORY, replay
from treesearch.lineage.database import Row
from treesearch.lineage.lineage import Lineage
from treesearch.models.requests import NewScore, Regrade


def regrade(lineage: Lineage, name: str, request: Regrade) -> None:
    tree = lineage.trees.resolve(name)
    sql = "select nodes.*, scores from nodes join node_payloads using (seq) where tree = ?"
    rows = {row["id"]: row for row in lineage.db.rows(sql, tree)}
    if unknown := request.nodes.keys() - rows.keys():
        raise InvalidRequest(f"node {min(unknown)[:64]!r} is not in this tree, or was purged; regrade again")
    statistics = _statistics(lineage, tree, rows, request) if request.name == "reward" else {}
    for node, row in rows.items():
        changes = {key: value for key, value in statistics.get(node, {}).items() if row[key] != value}
        if (scores := _scores(row, request.name, request.nodes.get(node))) != json.loads(row["scores"]):
            lineage.db.update("node_payloads", "seq", row["seq"], scores=json.dumps(scores))
            changes["scores"] = {}
        if changes:
            lineage.nodes.update(lineage.nodes.header(node), changes)


def _scores(row: Row, name: str, new: NewScore | None) -> dict[str, float]:
    scores: dict[str, float] = json.loads(row["scores"])
    was_listed = scores.pop(name, None) is not None
    if new and new.reward is not None and (was_listed or name != "reward"):
        scores[name] = new.reward
    return scores


def _statistics(lineage: Lineage, tree: str, rows: dict[str, Row], request: Regrade) -> dict[str, Row]:
    """The columns of every node, and the tree's record of its backups, as the new estimates make them."""
    db, estimates = lineage.db, {node: new.estimate for node, new in request.nodes.items()}
    totals = replay(db.rows(HISTORY, tree), {node: row["parent"] for node, row in rows.items()}, estimates)
    for backup in db.rows("select * from backups where tree = ?", tree):
        if (value := estimates.get(backup["node"])) is not None:  # An insert, since only those are replicated.
            db.run("insert or replace into backups values (?, ?, ?, ?)", tree, backup["key"], backup["node"], value)
    lineage.events.add(tree, "regrade", unscored=sorted(rows.keys() - estimates.keys()))
    columns = {}
    for node, (visits, total) in totals.items():
        new = request.nodes[node].model_dump() if node in request.nodes else {"reward": None, "estimate": None}
        columns[node] = new | {"visits": visits, "total": total}
    return columns
