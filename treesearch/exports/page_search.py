"""The browser's search, through the text that its page shows of each node.

api/web/static/saved.js does the same for an exported page.
"""

import json
import re
import shlex
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import takewhile
from typing import Any

from treesearch.exports.page_nodes import page_node
from treesearch.exports.screen import on_screen
from treesearch.lineage.nodes import record_fields
from treesearch.lineage.tree_reader import TreeReader
from treesearch.models.records import NodeRecord

_MAY_HIDE = "\\u", "\\r", "\\b", "request_delta"
"""With one of these, a node's JSON may show a word that it does not spell."""


def matches(reader: TreeReader, text: str, still_wanted: Callable[[], bool]) -> list[str]:
    wanted = _folded(text)
    words = re.findall("[a-z0-9]+", wanted)

    def may_match(stored: str) -> bool:
        lower = stored.lower()
        return all(word in lower for word in words) or not stored.isascii() or any(it in stored for it in _MAY_HIDE)

    candidates = takewhile(lambda _: still_wanted(), reader.rows_where(may_match))
    return [row["id"] for row in candidates if any(wanted in _folded(text) for text in _with_fields(_shown(row)))]


def _with_fields(texts: Iterator[str]) -> Iterator[str]:
    """The page shows a JSON object by its fields, with their escapes undone."""
    for text in texts:
        yield text
        if "\\" in text and text.lstrip().startswith("{"):
            with suppress(ValueError, RecursionError):
                yield from _strings(json.loads(text))


def _shown(row: dict[str, Any]) -> Iterator[str]:
    """What is quickest to get comes first."""
    yield from _typed(json.loads(row["action"]) or {})
    seen, metadata = json.loads(row["observation"]) or {}, json.loads(row["metadata"])
    yield from map(on_screen, _strings([seen.get("stdout"), seen.get("stderr"), metadata.get("tests")]))
    yield from _strings([metadata.get("label"), metadata.get("format_error")])
    turn = page_node(NodeRecord(**record_fields(row)))["turn"] or {}
    messages = [*turn.get("before", ()), *filter(None, [turn.get("reply")]), *turn.get("after", ())]
    yield from _strings([call["function"] for message in messages for call in message.get("tool_calls", ())])
    yield from (turn.get("reasoning", ""), *(on_screen(message["content"]) for message in messages))


def _typed(action: dict[str, Any]) -> Iterator[str]:
    for name, value in action.items():
        if name == "sequence":
            yield from (text for step in value for text in _typed(step))
        elif name == "write":
            files = (file if isinstance(file, str) else file.get("text") for file in value.values())
            yield from _strings([*value, *files])
        elif name in ("run", "agent") and isinstance(value, list):
            yield from (shlex.join(value), " ".join(value))
        elif name != "reply":
            yield from _strings(value)


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _strings(item)


def _folded(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text.casefold()).split())
