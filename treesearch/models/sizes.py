"""How large a request may be, and how that is measured. The server refuses by it, and the SDK splits by it."""

from typing import Any

from pydantic_core import to_json

MAX_BODY = 64 << 20
MAX_VALUES = 12_000_000
FREE_VALUES = 500_000
"""Beyond these, a body may hold one for every two of its bytes."""
MAX_ACTIONS = 100_000

_PIECE = 1 << 16
_WEIGHTS = {b",": 1, b":": 1, b"[": 3, b"{": 3}


def most_values(size: int) -> int:
    return min(FREE_VALUES + size // 2, MAX_VALUES)


def has_more_values(text: bytes, most: int) -> bool:
    """Without parsing it. A number counts as 1, a string or a name as 2, and an array or an object as 4.

    Parsed, each of those counts takes up to about 40 bytes. The last value of an array or an object counts one less.
    """
    count, in_string, escape = 0, 0, b""
    for at in range(0, len(text), _PIECE):
        piece = (escape + text[at : at + _PIECE]).replace(b"\\\\", b"").replace(b'\\"', b"")
        escape = b"\\" if piece.endswith(b"\\") else b""
        parts = piece.split(b'"')
        outside, quotes = b"".join(parts[in_string::2]), len(parts) - 1
        count += (in_string + quotes) // 2 + sum(weight * outside.count(mark) for mark, weight in _WEIGHTS.items())
        in_string = (in_string + quotes) % 2
        if count > most:
            return True
    return False


def has_too_many_actions(items: Any) -> bool:
    """Of actions or a batch's items, not yet validated. Steps count, and so do files that are given as objects."""
    count, lists = 0, [items]
    while lists:
        if isinstance(items := lists.pop(), list | tuple):
            if (count := count + len(items)) > MAX_ACTIONS:
                return True
            for action in (item.get("action", item) for item in items if isinstance(item, dict)):
                if isinstance(action, dict):
                    lists.append(action.get("sequence"))
                    if isinstance(files := action.get("write"), dict):
                        count += sum(isinstance(file, dict) for file in files.values())
    return count > MAX_ACTIONS


def json_size(value: Any) -> int:
    """The bytes of its JSON in UTF-8, with no spaces, and with every character counted as itself, not as its escape."""
    return unescaped_size(to_json(value))


def unescaped_size(text: bytes) -> int:
    """`json_size`, of what `to_json` has made."""
    text = text.replace(b"\\\\", b"_")
    return len(text) - text.count(b"\\") - 4 * text.count(b"\\u")
