"""What a tree's visits and values would be, had its backups carried other values."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

HISTORY = "select type, node, data from events where tree = ? and type in ('backup', 'regrade') order by cursor"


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
