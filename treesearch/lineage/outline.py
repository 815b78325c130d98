"""A tree as columns, without its outputs: small enough for a page to hold all of it."""

import json

from treesearch.errors import NotFound
from treesearch.lineage.large_values import FIELDS, unpacked
from treesearch.lineage.nodes import WHOLE
from treesearch.lineage.tree_reader import TreeReader
from treesearch.models.formatting import LABEL_LENGTH, label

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


def outline(reader: TreeReader, full_snapshot: int | None, after: int | None = None) -> str:
    """One JSON object. It has the nodes that changed past the event cursor `after`, unless it is `whole`."""
    db, tree = reader.db, reader.tree
    db.create_function("label", 1, lambda action: label(json.loads(action or "null")))
    given = {"tree": tree.id, "after": after}
    if not db.execute("select 1 from trees where id = :tree", given).fetchone():
        raise NotFound(f"there is no tree {tree.name!r}")
    [cursor] = db.execute("select coalesce(max(cursor), 0) from events where tree = :tree", given).fetchone()
    purged = "select 1 from events where tree = :tree and cursor > :after and type = 'purge'"
    whole = after is None or bool(db.execute(purged, given).fetchone())
    sql = f"""select {", ".join(f"json_group_array({value})" for value in _COLUMNS.values())} from (
            select * from nodes join node_payloads using (seq)
            where {"tree = :tree" if whole else f"id in ({_CHANGED})"} order by seq)"""
    arrays = db.execute(sql, given).fetchone()
    head = {"tree": tree.model_dump(), "cursor": cursor, "whole": whole, "full_snapshot": full_snapshot}
    columns = ",".join(f'"{name}":{array}' for name, array in zip(_COLUMNS, arrays, strict=True))
    return f'{json.dumps(head)[:-1]}, "columns": {{{columns}}}}}'


def matches(reader: TreeReader, text: str) -> list[str]:
    """The nodes whose id, action, label or output holds the text, in any case of ASCII letters."""
    reader.db.create_function("unpacked", 2, unpacked)
    action, observation, metadata = (
        f"iif(packed_{field} is null, {field}, unpacked(packed_{field}, null))" for field in FIELDS
    )
    fields = ["id", f"json_extract({metadata}, '$.label')"]
    fields += [f"json_extract({observation}, '$.{stream}')" for stream in ("stdout", "stderr")]
    sql = f"""select id from (select {WHOLE} where tree = ?1) where (
        {" or ".join(f"instr(lower({field}), lower(?2))" for field in fields)}
        or exists (select 1 from json_tree({action}) where instr(lower(atom), lower(?2))
            or path like '%.write' and instr(lower(json_tree.key), lower(?2))))"""
    return [node for (node,) in reader.db.execute(sql, [reader.tree.id, text])]
