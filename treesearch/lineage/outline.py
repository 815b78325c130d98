"""A tree as columns, without its outputs: small enough for a page to hold all of it."""

import json
import sqlite3
from collections.abc import Iterator
from typing import Any

from treesearch.errors import NotFound, TreesearchError
from treesearch.models.formatting import LABEL_LENGTH, label
from treesearch.models.records import TreeRecord

_COLUMNS = {
    **{name: name for name in ("id", "parent", "depth", "created", "state", "terminal", "pinned", "link")},
    **{name: name for name in ("reward", "visits", "stored")},
    "value": "total / nullif(visits, 0)",
    "latency": "round(json_extract(timings, '$.restore_ms'), 1)",
    "hot": "json_extract(timings, '$.start') != 'cold'",
    "failed": "json_extract(observation, '$.exit_code') or json_extract(observation, '$.timed_out')",
    # Most actions are a shell line, which SQLite can shorten without calling Python.
    "label": f"""substr(case
        when json_type(metadata, '$.label') = 'text' then json_extract(metadata, '$.label')
        when json_type(action, '$.run') = 'text' then json_extract(action, '$.run')
        else label(action) end, 1, {LABEL_LENGTH})""",
}
_CHANGED = """with recursive recent as (select * from events where tree = :tree and cursor > :after),
    visited(id) as (
        select node from recent where type = 'backup'
        union select parent from nodes join visited using (id))
    select id from visited union select node from recent
    union select value from recent, json_each(data, '$.nodes')
    union select value from recent, json_each(data, '$.path')"""


async def full_snapshot_bytes(service: Any, tree: TreeRecord) -> int | None:
    """The least that a snapshot without deltas takes: the memory that the root has in use, and no disk."""
    try:
        return await service.context.worker.blobs.memory_in_use(
            service.lineage.nodes.manifests([tree.origin])[tree.origin]
        )
    except TreesearchError:  # A damaged tree can still be looked at.
        return None


def outline(
    db: sqlite3.Connection, tree: TreeRecord, full_snapshot: int | None, after: int | None = None
) -> Iterator[str]:
    """Pieces of one JSON object. It has the nodes that changed past the event cursor `after`, unless it is `whole`."""
    db.create_function("label", 1, lambda action: label(json.loads(action or "null")))
    given = {"tree": tree.id, "after": after}
    if not db.execute("select 1 from trees where id = :tree", given).fetchone():
        raise NotFound(f"there is no tree {tree.name!r}")
    [cursor] = db.execute("select coalesce(max(cursor), 0) from events where tree = :tree", given).fetchone()
    purged = "select 1 from events where tree = :tree and cursor > :after and type = 'purge'"
    whole = after is None or bool(db.execute(purged, given).fetchone())
    arrays = db.execute(
        f"""select {", ".join(f"json_group_array({value})" for value in _COLUMNS.values())} from (
            select * from nodes join node_payloads using (seq)
            where {"tree = :tree" if whole else f"id in ({_CHANGED})"} order by seq)""",
        given,
    ).fetchone()
    head = {"tree": tree.model_dump(), "cursor": cursor, "whole": whole, "full_snapshot": full_snapshot}
    yield f'{json.dumps(head)[:-1]}, "columns": '
    for at, name in enumerate(_COLUMNS):
        yield f'{"," if at else "{"}"{name}":{arrays[at]}'
    yield "}}"


def matches(db: sqlite3.Connection, tree: str, text: str) -> list[str]:
    """The nodes whose id, action, label or output holds the text, in any case of ASCII letters."""
    places = ["id", "json_extract(metadata, '$.label')"]
    places += [f"json_extract(observation, '$.{stream}')" for stream in ("stdout", "stderr")]
    sql = f"""select id from nodes join node_payloads using (seq) where tree = ?1 and (
        {" or ".join(f"instr(lower({place}), lower(?2))" for place in places)}
        or exists (select 1 from json_tree(action) where instr(lower(atom), lower(?2))
            or path like '%.write' and instr(lower(json_tree.key), lower(?2))))"""
    return [node for (node,) in db.execute(sql, [tree, text])]
