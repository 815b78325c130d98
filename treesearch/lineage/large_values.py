"""A node's large action, observation or metadata: compressed, apart from its row, and counted in its tree's bytes."""

import json
from collections.abc import Iterable
from typing import NamedTuple

import zstandard
from pydantic_core import from_json

from treesearch.lineage.database import AMONG, Database, Row, listed
from treesearch.models.formatting import LABEL_LENGTH, label

LARGE = 16 << 10
"""Characters of JSON from which a value is large."""
FIELDS = "action", "observation", "metadata"
_QUERIED = "exit_code", "timed_out", "label", "ending", "cached", "policy_version"


def packed_column(field: str) -> str:
    """To select beside a node's own columns."""
    return f"(select data from large_values where seq = nodes.seq and field = '{field}') as packed_{field}"


PACKED = ", ".join(map(packed_column, FIELDS))


class Packed(NamedTuple):
    data: bytes
    summary: str
    """What the node's row holds in its place: the little that queries look at."""


class LargeValues:
    def __init__(self, db: Database) -> None:
        self._db = db

    def put(self, tree: str, seq: int, field: str, value: str | Packed | None) -> str | None:
        """Returns what the node's row is to hold."""
        if not isinstance(value := packed(field, value), Packed):
            return value
        self._db.insert("large_values", seq=seq, field=field, data=value.data)
        self.count(tree, len(value.data))
        return value.summary

    def replace(self, tree: str, seq: int, field: str, value: str | Packed | None) -> str | None:
        where = "from large_values where seq = ? and field = ?"
        if size := self._db.value(f"select length(data) {where}", seq, field):
            self._db.run(f"delete {where}", seq, field)
            self.count(tree, -size)
        return self.put(tree, seq, field, value)

    def of_nodes(self, tree: str, nodes: Iterable[str]) -> int:
        sql = f"select total(length(data)) from nodes join large_values using (seq) where id {AMONG} and +tree = ?"
        return int(self._db.value(sql, listed(nodes), tree))

    def of_tree(self, tree: str) -> int:
        return int(self._db.value("select large_bytes from trees where id = ?", tree) or 0)

    def uncount(self, tree: str, nodes: Iterable[str]) -> int:
        """For nodes that are about to be deleted, and their values with them."""
        if size := self.of_nodes(tree, nodes):
            self.count(tree, -size)
        return size

    def count(self, tree: str, size: int) -> None:
        sql = "update trees set bytes = max(0, bytes + ?1), large_bytes = large_bytes + ?1 where id = ?2"
        self._db.run(sql, size, tree)


def packed(field: str, value: str | Packed | None) -> str | Packed | None:
    """JSON as it is stored. The event loop may be waiting, so the level is the quickest."""
    if isinstance(value, str) and len(value) >= LARGE:
        data = bytes(memoryview(zstandard.compress(value.encode(), 1)))  # zstandard's own keeps room for the input.
        return Packed(data, json.dumps(_summary(field, value)))
    return value


def unpacked(data: bytes | None, text: str) -> str:
    """A field's JSON, from its two columns. A row made in format 1 holds even a large value itself."""
    return zstandard.decompress(data).decode() if data else text


def whole(row: Row) -> dict[str, str]:
    """Each field's JSON, from a row with `PACKED`."""
    return {field: unpacked(row[f"packed_{field}"], row[field]) for field in FIELDS}


def _summary(field: str, text: str) -> Row:
    if field == "action":
        return {"run": label(from_json(text))}
    value = from_json(text) if any(f'"{key}"' in text for key in _QUERIED) else {}  # Parsing takes far longer.
    kept = {key: value[key] for key in _QUERIED if key in value and isinstance(value[key], str | int)}
    if field == "observation" and value.get("exit_codes"):
        kept["exit_codes"] = value["exit_codes"]
    return {key: each[:LABEL_LENGTH] if isinstance(each, str) else each for key, each in kept.items()}
