"""Backups, which add a visit and a value along a path, and regrades, which replay them all with other values."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from treesearch.errors import Conflict, InvalidRequest
from treesearch.lineage.database import Database, Row
from treesearch.lineage.events import EventLog
from treesearch.lineage.nodes import NodeHeader
from treesearch.models.requests import Backup, NewScore, Regrade

HISTORY = "select type, node, data from events where tree = ? and type in ('backup', 'regrade') order by cursor"


class ScoreTable:
    def __init__(self, db: Database, events: EventLog) -> None:
        self._db, self._events = db, events

    def backup(self, node: NodeHeader, path: list[str], backup: Backup) -> None:
        """One that has a key or a lease counts once."""
        value, key = backup.value, backup.key or backup.lease
        if key is None or self._is_first(node, key, value):
            for visited in reversed(path):
                self._db.run("update nodes set visits = visits + 1, total = total + ? where id = ?", value, visited)
                value *= backup.discount
            details = backup.model_dump(include={"value", "discount", "path"}, exclude_none=True)
            self._events.add(node.tree, "backup", node.id, **details)

    def regrade(self, tree: str, request: Regrade) -> None:
        """Replace one score throughout a tree, along with all that was worked out from it."""
        sql = "select nodes.*, scores from nodes join node_payloads using (seq) where tree = ?"
        rows = {row["id"]: row for row in self._db.rows(sql, tree)}
        if unknown := request.nodes.keys() - rows.keys():
            raise InvalidRequest(f"node {min(unknown)[:64]!r} is not in this tree, or was purged; regrade again")
        statistics = self._statistics(tree, rows, request) if request.name == "reward" else {}
        for node, row in rows.items():
            changes = {key: value for key, value in statistics.get(node, {}).items() if row[key] != value}
            changed = list(changes)
            self._db.update("nodes", "seq", row["seq"], **changes)
            if (scores := _scores(row, request.name, request.nodes.get(node))) != json.loads(row["scores"]):
                self._db.update("node_payloads", "seq", row["seq"], scores=json.dumps(scores))
                changed.append("scores")
            if changed:
                self._events.add(tree, "update", node, **changes, changed=sorted(changed))

    def _is_first(self, node: NodeHeader, key: str, value: float) -> bool:
        earlier = self._db.row("select node, value from backups where tree = ? and key = ?", node.tree, key)
        visited = self._db.value("select visits from nodes where id = ?", node.id)
        if earlier is None or (earlier["node"] == node.id and not visited):  # A regrade may have taken the visit away.
            self._db.run("insert or replace into backups values (?, ?, ?, ?)", node.tree, key, node.id, value)
            return True
        if earlier != {"node": node.id, "value": value}:
            raise Conflict(f"key {key!r} already backed up {earlier['value']} from node {earlier['node']}")
        return False

    def _statistics(self, tree: str, rows: dict[str, Row], request: Regrade) -> dict[str, Row]:
        """The columns of every node, and the tree's record of its backups, as the new estimates make them."""
        db, estimates = self._db, {node: new.estimate for node, new in request.nodes.items()}
        totals = replay(db.rows(HISTORY, tree), {node: row["parent"] for node, row in rows.items()}, estimates)
        for backup in db.rows("select * from backups where tree = ?", tree):
            if (value := estimates.get(backup["node"])) is not None:  # An insert, since only those are replicated.
                db.run("insert or replace into backups values (?, ?, ?, ?)", tree, backup["key"], backup["node"], value)
        self._events.add(tree, "regrade", unscored=sorted(rows.keys() - estimates.keys()))
        columns = {}
        for node, (visits, total) in totals.items():
            new = request.nodes[node].model_dump() if node in request.nodes else {"reward": None, "estimate": None}
            columns[node] = new | {"visits": visits, "total": total}
        return columns


def _scores(row: Row, name: str, new: NewScore | None) -> dict[str, float]:
    scores: dict[str, float] = json.loads(row["scores"])
    was_listed = scores.pop(name, None) is not None
    if new and new.reward is not None and (was_listed or name != "reward"):
        scores[name] = new.reward
    return scores


def replay(
    history: Iterable[Any], parents: Mapping[str, str | None], values: Mapping[str, float]
) -> dict[str, tuple[int, float]]:
    """Each node's visits and total, from the rows of `HISTORY`. A backup from a node with no value does not count."""
    totals = dict.fromkeys(parents, (0, 0.0))

    def upwards(node: str | None) -> Iterator[str]:
        while node:
            yield node
            node = parents[node]

    for node, backups in _by_node(history).items():
        for backup in backups if node in values else ():
            value = values[node]
            for visited in reversed(backup["path"]) if "path" in backup else upwards(node):
                if visited in totals:
                    totals[visited] = totals[visited][0] + 1, totals[visited][1] + value
                value *= backup["discount"]
    return totals


def _by_node(history: Iterable[Any]) -> dict[str, list[dict[str, Any]]]:
    """A node that a regrade left unscored is visited anew by the next search, and that replaces its earlier visits."""
    backups: dict[str, list[dict[str, Any]]] = defaultdict(list)
    unscored: set[str] = set()
    for event in history:
        node, data = event["node"], json.loads(event["data"])
        if event["type"] == "regrade":
            unscored = set(data["unscored"])
        elif node in unscored:
            unscored.remove(node)
            backups[node] = [data]
        else:
            backups[node].append(data)
    return backups
