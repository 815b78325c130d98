"""Backups, which add a visit and a value along a path, and regrades, which replay them all with other values."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from treesearch.errors import Conflict, InvalidRequest
from treesearch.lineage.database import Database, Row
from treesearch.lineage.events import EventLog, NewEvent
from treesearch.lineage.nodes import NodeHeader
from treesearch.models.requests import Backup, NewScore, Regrade

HISTORY = "select type, node, data from events where tree = ? and type in ('backup', 'regrade') order by cursor"
_COLUMNS = "reward, estimate, terminal, visits, total"


@dataclass
class RegradePlan:
    """The rows that a regrade writes. A thread can work them out, which leaves only the writing to the event loop."""

    cursor: int
    """The tree's last event at that moment. After another, the plan is out of date."""
    columns: list[tuple[object, ...]] = field(default_factory=list)
    scores: list[tuple[str, int]] = field(default_factory=list)
    backups: list[tuple[str, str, str, float]] = field(default_factory=list)
    events: list[NewEvent] = field(default_factory=list)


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

    def plan_regrade(self, tree: str, request: Regrade) -> RegradePlan:
        """How to replace one score throughout a tree, along with all that was worked out from it. It only reads."""
        plan = RegradePlan(self._events.latest(tree))
        sql = "select id, parent from nodes where tree = ?"
        parents = {row["id"]: row["parent"] for row in self._db.each(sql, tree)}
        if (unknown := next((node for node in request.nodes if node not in parents), None)) is not None:
            raise InvalidRequest(f"node {unknown[:64]!r} is not in this tree, or was purged; regrade again")
        totals = self._plan_backups(plan, tree, parents, request) if request.name == "reward" else None
        sql = f"select id, seq, scores, {_COLUMNS} from nodes join node_payloads using (seq) where tree = ?"
        for row in self._db.each(sql, tree):
            new = request.nodes.get(node := row["id"])
            columns = _columns(row, new, *totals[node]) if totals else {}
            if changes := {name: value for name, value in columns.items() if row[name] != value}:
                plan.columns.append((*columns.values(), row["seq"]))
            changed = list(changes)
            if (scores := _scores(row, request.name, new)) != json.loads(row["scores"]):
                plan.scores.append((json.dumps(scores), row["seq"]))
                changed.append("scores")
            if changed:
                plan.events.append(("update", node, json.dumps(changes | {"changed": sorted(changed)})))
        return plan

    def regrade(self, tree: str, request: Regrade, plan: RegradePlan) -> None:
        if plan.cursor != self._events.latest(tree):
            plan = self.plan_regrade(tree, request)
        self._db.run_many(f"update nodes set ({_COLUMNS}) = (?, ?, ?, ?, ?) where seq = ?", plan.columns)
        self._db.run_many("update node_payloads set scores = ? where seq = ?", plan.scores)
        # An insert, since only those are replicated.
        self._db.run_many("insert or replace into backups values (?, ?, ?, ?)", plan.backups)
        if plan.events:
            self._events.add_many(tree, plan.events)

    def _is_first(self, node: NodeHeader, key: str, value: float) -> bool:
        earlier = self._db.row("select node, value from backups where tree = ? and key = ?", node.tree, key)
        visited = self._db.value("select visits from nodes where id = ?", node.id)
        if earlier is None or (earlier["node"] == node.id and not visited):  # A regrade may have taken the visit away.
            self._db.run("insert or replace into backups values (?, ?, ?, ?)", node.tree, key, node.id, value)
            return True
        if earlier != {"node": node.id, "value": value}:
            raise Conflict(f"key {key!r} already backed up {earlier['value']} from node {earlier['node']}")
        return False

    def _plan_backups(
        self, plan: RegradePlan, tree: str, parents: dict[str, str | None], request: Regrade
    ) -> dict[str, tuple[int, float]]:
        """Gives the tree's record of its backups the new estimates. Returns each node's visits and total."""
        estimates = {node: new.estimate for node, new in request.nodes.items()}
        for backup in self._db.each("select key, node from backups where tree = ?", tree):
            if backup["node"] in estimates:
                plan.backups.append((tree, backup["key"], backup["node"], estimates[backup["node"]]))
        plan.events.append(("regrade", None, json.dumps({"unscored": sorted(parents.keys() - estimates.keys())})))
        return replay(self._db.each(HISTORY, tree), parents, estimates)


def _columns(row: Row, new: NewScore | None, visits: int, total: float) -> Row:
    """In the order of `_COLUMNS`. A node that loses its score still ends as it did."""
    reward, estimate, terminal = (new.reward, new.estimate, new.terminal) if new else (None, None, row["terminal"])
    return {"reward": reward, "estimate": estimate, "terminal": terminal, "visits": visits, "total": total}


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
