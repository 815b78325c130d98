"""Taking in a tree's rows from a file that anyone may have made."""

import json
import math
import re
import sqlite3
from collections.abc import Callable
from graphlib import TopologicalSorter
from typing import Any

from pydantic import TypeAdapter

from storage.concurrency import uncancellable
from treesearch.errors import Conflict, InvalidRequest
from treesearch.lineage import Lineage
from treesearch.lineage.changes import Changes
from treesearch.lineage.database import AMONG, Row, listed, new_id
from treesearch.lineage.large_values import FIELDS, Packed, unpacked
from treesearch.lineage.nodes import JOINED, record_fields
from treesearch.lineage.templates import HIDDEN
from treesearch.models.fields import Name
from treesearch.models.records import Budget, Event, NodeRecord
from vmm.manifest import Manifest

_ID = re.compile(r"\b[0-9a-f]{16}\b")
_TYPES: dict[str, tuple[type, ...]] = {"TEXT": (str, Packed), "INTEGER": (int,), "REAL": (int, float)}
_NAME = TypeAdapter[str](Name)
_LARGEST = 1e200
_SHAPES = {field: TypeAdapter[Any](NodeRecord.__annotations__[field]) for field in FIELDS}


def parse(records: bytes) -> Changes:
    """For a thread, which checks the large values so that `add_tree` need not unpack them."""
    try:
        rows = Changes.load(records)
        for row in rows.payloads.values():
            for field, shape in _SHAPES.items():
                if isinstance(row[field], Packed):
                    shape.dump_json(shape.validate_python(json.loads(unpacked(*row[field]))))
    except (ValueError, RecursionError):
        raise InvalidRequest("the archive's records are malformed; save the tree again") from None
    return rows


def nearest_ready_above(rows: Changes) -> dict[str, str | None]:
    """For the template and then each ready node, the nearest of those above it."""
    assert rows.template
    above: dict[str, str | None] = {rows.template["id"]: None}
    nearest: dict[str | None, str] = {None: rows.template["id"]}
    for node, row in rows.nodes.items():
        nearest[node] = nearest[row["parent"]]
        if row["state"] == "ready":
            above[node], nearest[node] = nearest[node], node
    return above


async def add_tree(
    lineage: Lineage,
    rows: Changes,
    project: str,
    name: str | None,
    snapshots: dict[str, tuple[Manifest, str | None]],
    owned: dict[str, list[str]],
    accept: Callable[[str], None],
) -> str:
    """Add the tree, and return its id. Hold the deletion lock, since a large one comes in as orphans.

    `accept` is given that id in the transaction that makes the tree appear, and may still refuse it.
    """

    def checked(lineage: Lineage) -> tuple[str, Changes]:
        _require(rows.tree and rows.template and rows.tree_payload)
        _require_typed(lineage, rows)
        _require_tree(rows)
        _require(nearest_ready_above(rows) == {owner: above for owner, (_, above) in snapshots.items()})
        _require_free(lineage, project, chosen := _NAME.validate_python(name or (rows.tree or {})["name"]))
        return chosen, _with_local_ids(lineage, rows, snapshots, owned)

    tree = new_id()
    try:
        name, rows = await lineage.read(checked)
        rest, large_bytes = await lineage.bulk.preload(tree, project, [rows])
        await lineage.read(lambda lineage: _read_back_rows(lineage, tree))
        async with lineage.writing():
            _require_free(lineage, project, name)
            lineage.bulk.finish(tree, project, name, rest, large_bytes)
            _read_back_tree(lineage, tree)
            if rest[0].nodes:  # It is small, so none of it was preloaded.
                _read_back_rows(lineage, tree)
            accept(tree)
    except (ValueError, LookupError, TypeError, OverflowError, RecursionError, sqlite3.IntegrityError):
        raise InvalidRequest("the archive's records do not describe a tree; save the tree again") from None
    finally:
        await uncancellable(lineage.bulk.delete_orphans(tree))
    return tree


def _require_free(lineage: Lineage, project: str, name: str) -> None:
    if name.startswith(HIDDEN) or lineage.trees.named(project, name):
        raise Conflict(f"the name {name!r} is taken; give the imported tree another")


def _require(condition: object) -> None:
    if not condition:
        raise ValueError


def _require_typed(lineage: Lineage, rows: Changes) -> None:
    """SQLite itself stores a value of any type in any column."""
    tables: dict[str, list[Row]] = {
        "trees": [rows.tree or {}],
        "templates": [rows.template or {}],
        "tree_payloads": [rows.tree_payload or {}],
        "nodes": list(rows.nodes.values()),
        "node_payloads": list(rows.payloads.values()),
        "backups": rows.backups,
        "events": rows.events,
    }
    for table, found in tables.items():
        types = {row["name"]: _TYPES[row["type"]] for row in lineage.db.rows(f"pragma table_info({table})")}
        for row in found:
            _require(not row.keys() & {"seq", "cursor", "tree"})
            for column, value in row.items():
                _require(value is None or isinstance(value, types[column]))
                _require(not isinstance(value, float) or (math.isfinite(value) and abs(value) < _LARGEST))


def _require_tree(rows: Changes) -> None:
    tree, depths = rows.tree or {}, dict[str | None, int]({None: -1})
    graph = TopologicalSorter[str]()
    for node, row in rows.nodes.items():
        _require(_ID.fullmatch(node) and (row["parent"] is None) == (node == tree["origin"]))
        _require(row["depth"] == depths[row["parent"]] + 1 and (row["link"] is None or row["link"] in rows.nodes))
        depths[node] = row["depth"]
        for earlier, later in ((row["parent"], node), (node, row["link"])):
            if earlier and later:
                graph.add(later, earlier)
    _require(tree["root"] in rows.nodes and rows.payloads.keys() == rows.nodes.keys())
    _require((rows.template or {})["id"] not in rows.nodes)
    graph.prepare()  # A cycle raises a ValueError.


def _with_local_ids(
    lineage: Lineage, rows: Changes, snapshots: dict[str, tuple[Manifest, str | None]], owned: dict[str, list[str]]
) -> Changes:
    """Nodes keep their ids, unless one is taken here. A network is for the importer to grant, not the file."""
    tree, template = rows.tree or {}, rows.template or {}
    sql = f"select 1 from (select id from nodes union all select owner from blobs) where id {AMONG}"
    taken = lineage.db.value(sql, listed(rows.nodes))
    ids = {node: new_id() if taken else node for node in rows.nodes} | {template["id"]: new_id()}

    def renamed(row: Row, *columns: str) -> Row:
        return row | {column: ids.get(row[column], row[column]) for column in columns}

    def manifest(owner: str) -> Row:  # A pruned node's is never restored, so the template's stands in for it.
        return {"manifest": snapshots.get(owner, snapshots[template["id"]])[0].model_dump_json()}

    return Changes.model_construct(
        tree=renamed(tree, "root", "origin") | {"template": ids[template["id"]], "network": "null"},
        template=renamed(template, "id") | manifest(template["id"]),
        tree_payload=rows.tree_payload,
        nodes={ids[node]: renamed(row, "parent", "link") for node, row in rows.nodes.items()},
        payloads={ids[node]: row | manifest(node) for node, row in rows.payloads.items()},
        blobs={ids[owner]: digests for owner, digests in owned.items()},
        backups=[renamed(row, "node") for row in rows.backups],
        events=[
            renamed(row, "node") | {"data": _ID.sub(lambda found: ids.get(found[0], found[0]), row["data"])}
            for row in rows.events
        ],
    )


def _read_back_tree(lineage: Lineage, tree: str) -> None:
    """Many columns hold JSON. Whatever the API could not give out again is refused now."""
    record = lineage.trees.get(tree)
    record.model_dump_json()
    Budget.model_validate(record.budget)
    _require(isinstance(lineage.templates.of_tree(tree).metadata, dict))


def _read_back_rows(lineage: Lineage, tree: str) -> None:
    for row in lineage.db.each(f"select * from {JOINED} where tree = ?", tree):
        NodeRecord(**record_fields(row)).model_dump_json()
    for row in lineage.db.each("select * from events where tree = ?", tree):
        Event(**row | {"data": json.loads(row["data"])}).model_dump_json()
