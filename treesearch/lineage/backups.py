"""Backups, which add a visit and a value along a path: making one, and replaying them all with other values."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from treesearch.errors import Conflict
from treesearch.lineage.database import Database
from treesearch.lineage.events import EventLog
from treesearch.lineage.nodes import NodeHeader
from treesearch.models.requests import Backup

HISTORY = "select type, node, data from events where tree = ? and type in ('backup', 'regrade') order by cursor"


class BackupTable:
    def __init__(self, db: Database, events: EventLog) -> None:
        self._db, self._events = db, events

    def add(self, node: NodeHeader, path: list[str], backup: Backup) -> None:
        """One that has a key or a lease counts once."""
        value, key = backup.value, backup.key or backup.lease
        if key is None or self._is_first(node, key, value):
            for visited in reversed(path):
                self._db.run("update nodes set visits = visits + 1, total = total + ? where id = ?", value, visited)
                value *= backup.discount
            details = backup.model_dump(include={"value", "discount", "path"}, exclude_none=True)
            self._events.add(node.tree, "backup", node.id, **details)

    def _is_first(self, node: NodeHeader, key: str, value: float) -> bool:
        earlier = self._db.row("select node, value from backups where tree = ? and key = ?", node.tree, key)
        visited = self._db.value("select visits from nodes where id = ?", node.id)
        if earlier is None or (earlier["node"] == node.id and not visited):  # A regrade may have taken the visit away.
            self._db.run("insert or replace into backups values (?, ?, ?, ?)", node.tree, key, node.id, value)
            return True
        if earlier != {"node": node.id, "value": value}:
            raise Conflict(f"key {key!r} already backed up {earlier['value']} from node {earlier['node']}")
        return False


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
