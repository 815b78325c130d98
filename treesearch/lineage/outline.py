"""A tree as columns, without its outputs: small enough for a page to hold all of it."""

import json

from treesearch.lineage.tree_reader import TreeReader
from treesearch.models.formatting import LABEL_LENGTH, label

_COLUMNS = {
    **{name: name for name in ("id", "parent", "depth", "created", "state", "terminal", "pinned", "link")},
    **{name: name for name in ("reward", "visits", "stored")},
    "value": "total / nullif(visits, 0)",
    "latency": "round(json_extract(timings, '$.restore_ms'), 1)",
    "hot": "json_extract(timings, '$.start') != 'cold'",
    "failed": "json_extract(observation, '$.timed_out') or json_extract(observation, '$.exit_code') > 0",
    # Most actions are a shell line, which SQLite can shorten without calling Python.
    "label": f"""substr(case
        when json_type(metadata, '$.label') = 'text' then json_extract(metadata, '$.label')
        when json_type(action, '$.run') = 'text' then json_extract(action, '$.run')
        else label(action, json_array_length(observation, '$.exit_codes')) end, 1, {LABEL_LENGTH})""",
}
_CHANGED = """with recursive recent as (select * from events where tree = :tree and cursor > :after),
    visited(id) as (
        select node from recent where type = 'backup'
        union select parent from nodes join visited using (id))
    select id from visited union select node from recent
    union select value from recent, json_each(data, '$.nodes')
    union select value from recent, json_each(data, '$.path')"""


def outline(reader: TreeReader, full_snapshot: int | None, after: int | None = None) -> str:
    """One JSON object. It has the nodes that changed past the event cursor `after`, unless it is `whole`."""
    db, tree = reader.db, reader.tree
    db.create_function("label", 2, _label)
    given = {"tree": tree.id, "after": after}
    [cursor] = db.execute("select coalesce(max(cursor), 0) from events where tree = :tree", given).fetchone()
    purged = "select 1 from events where tree = :tree and cursor > :after and type = 'purge'"
    whole = after is None or after > cursor or bool(db.execute(purged, given).fetchone())
    sql = f"""select {", ".join(f"json_group_array({value})" for value in _COLUMNS.values())} from (
            select * from nodes join node_payloads using (seq)
            where {"tree = :tree" if whole else f"id in ({_CHANGED})"} order by seq)"""
    arrays = db.execute(sql, given).fetchone()
    head = {"tree": tree.model_dump(), "cursor": cursor, "whole": whole, "full_snapshot": full_snapshot}
    head["numbers"] = _numbers(reader) if whole else None
    columns = ",".join(f'"{name}":{array}' for name, array in zip(_COLUMNS, arrays, strict=True))
    return f'{json.dumps(head)[:-1]}, "columns": {{{columns}}}}}'


def _label(action: str | None, steps_run: int | None) -> str:
    """A sequence that stopped names only the steps that ran."""
    parsed = json.loads(action or "null")
    if steps_run and (skipped := len(parsed.get("sequence", ())) - steps_run) > 0:
        note = f" ({skipped} not run)"
        return label({"sequence": parsed["sequence"][:steps_run]})[: LABEL_LENGTH - len(note)] + note
    return label(parsed)


def _numbers(reader: TreeReader) -> list[int] | None:
    """Each node's place among all that the tree has made. None if that is its place in the outline."""
    db, tree = reader.db, reader.tree
    ids = db.execute("select id from nodes where tree = ? order by seq", [tree.id]).fetchall()
    if len(ids) > tree.spent.nodes:
        return None
    made = db.execute("select node from events where tree = ? and type = 'node' order by cursor", [tree.id])
    numbers = {node: number for number, (node,) in enumerate(made)}
    return [numbers.get(node, at) for at, (node,) in enumerate(ids)]
