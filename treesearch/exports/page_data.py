"""A tree as the elements that the browser's page reads when it has no server."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from treesearch.exports.json_lines import array
from treesearch.exports.page_nodes import page_node
from treesearch.lineage.outline import outline
from treesearch.lineage.tree_reader import ScoredNode, TreeCopy, TreeReader
from treesearch.models.sizes import json_size

MAX_TEXT = 1 << 16
"""Characters kept of each output, and the most JSON that a node's metadata may take."""
_LEFT_OUT = "[left out of this file]"


def elements(reader: TreeReader, full_snapshot: int | None) -> Iterator[str]:
    columns, events = outline(reader, full_snapshot), reader.copy_events()
    nodes = map(_clipped, TreeCopy(reader).nodes())
    return chain(element("outline", [columns]), element("nodes", array(nodes)), element("events", array(events)))


def element(name: str, pieces: Iterable[str]) -> Iterator[str]:
    """JSON with no `<` in it, so that nothing in it can end its element."""
    yield f'<script type="application/json" id="saved-{name}">'
    yield from (piece.replace("<", "\\u003c") for piece in pieces)
    yield "</script>\n"


def _clipped(node: ScoredNode) -> dict[str, Any]:
    record = page_node(node)
    if node.observation:
        _clip_outputs(record["observation"])
    for message in chain.from_iterable((record["turn"] or {}).get(part, ()) for part in ("before", "after")):
        message["content"] = _shortened(message["content"])
    if json_size(metadata := record["metadata"]) > MAX_TEXT:
        share = max(MAX_TEXT // len(metadata), len(_LEFT_OUT))
        record["metadata"] = {name: _LEFT_OUT if json_size(it) > share else it for name, it in metadata.items()}
    return record


def _clip_outputs(observation: dict[str, Any]) -> None:
    for stream in ("stdout", "stderr"):
        if len(text := observation.get(stream, "")) > MAX_TEXT:
            observation |= {stream: _shortened(text), "truncated": True}
    for step in observation.get("steps") or ():
        _clip_outputs(step)


def _shortened(text: str) -> str:
    return text if len(text) <= MAX_TEXT else f"{text[: MAX_TEXT // 2]}\n[…]\n{text[-MAX_TEXT // 2 :]}"
