"""The browser and one tree, as a single file that needs no server."""

import base64
import json
import re
import secrets
import sqlite3
from collections.abc import Iterable, Iterator
from typing import Any

from api.web.files import STATIC, STRICT
from treesearch.lineage.outline import outline
from treesearch.lineage.tree_reader import ScoredNode, TreeCopy
from treesearch.models.records import TreeRecord

MAX_TEXT = 1 << 16
"""Characters kept of each output, and the most JSON that a node's metadata may take."""


def page(db: sqlite3.Connection, tree: TreeRecord, full_snapshot: int | None) -> Iterator[str]:
    columns = list(outline(db, tree, full_snapshot))
    db.execute(
        "create table history as select time, type, node, data from events where tree = ? order by cursor", [tree.id]
    )
    copy, nonce = TreeCopy(db, tree), secrets.token_hex(16)
    head, _, tail = re.split(r"<!-- /?files -->", _read("index.html"))
    modules = {path.name: _module(path.name) for path in sorted(STATIC.glob("*.js"))}
    policy = f"{STRICT}; script-src 'nonce-{nonce}'; style-src 'nonce-{nonce}'"
    yield f"""{head}<meta http-equiv="Content-Security-Policy" content="{policy}">
<style nonce="{nonce}">{_read("theme.css")}{_read("layout.css")}</style>
<script nonce="{nonce}">{_read("vendor/d3.js")}</script>
<script nonce="{nonce}" type="importmap">{json.dumps({"imports": modules})}</script>
<script nonce="{nonce}" type="module">import "main.js"</script>
"""
    events = db.execute("select * from history")
    yield from _data("licences", [json.dumps(_read("vendor/LICENSES.txt"))])
    yield from _data("outline", columns)
    yield from _data("nodes", _array(map(_clipped, copy.nodes())))
    yield from _data("events", _array({**event, "data": json.loads(event["data"])} for event in events))
    yield tail


def _read(name: str) -> str:
    return (STATIC / name).read_text(encoding="utf-8")


def _module(name: str) -> str:
    """A module at a data: address has no folder, so its imports go by the bare names in the import map."""
    source = _read(name).replace(' from "./', ' from "')
    return f"data:text/javascript;base64,{base64.b64encode(source.encode()).decode()}"


def _data(name: str, pieces: Iterable[str]) -> Iterator[str]:
    """JSON with no `<` in it, so that nothing in it can end its element."""
    yield f'<script type="application/json" id="saved-{name}">'
    yield from (piece.replace("<", "\\u003c") for piece in pieces)
    yield "</script>\n"


def _array(items: Iterable[Any]) -> Iterator[str]:
    yield "["
    yield from (f"{',' if at else ''}{json.dumps(item)}" for at, item in enumerate(items))
    yield "]"


def _clipped(node: ScoredNode) -> dict[str, Any]:
    record = node.model_dump(exclude={"observation": {"stdout_base64", "stderr_base64"}})
    for stream in ("stdout", "stderr") if node.observation else ():
        if len(text := record["observation"][stream]) > MAX_TEXT:
            kept = f"{text[: MAX_TEXT // 2]}\n[…]\n{text[-MAX_TEXT // 2 :]}"
            record["observation"] |= {stream: kept, "truncated": True}
    if len(json.dumps(node.metadata)) > MAX_TEXT:
        record["metadata"] = dict.fromkeys(node.metadata, "[left out of this file]")
    return record
