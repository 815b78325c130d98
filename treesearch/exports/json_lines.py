"""Rows as JSON Lines, in pieces. A row that holds a whole path may be too large to hold at once."""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

# In ASCII, since some readers break lines at Unicode's separators too.
_encode = json.JSONEncoder(separators=(",", ":")).encode


@dataclass(eq=False)
class LazyList:
    """A field of a row, whose items are made as they are written."""

    items: Callable[[], Iterator[Any]]

    def __iter__(self) -> Iterator[Any]:
        return self.items()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LazyList | list) and all(mine == theirs for mine, theirs in zip_longest(self, other))


def lines(rows: Iterable[dict[str, Any]]) -> Iterator[str]:
    for row in rows:
        if not any(isinstance(value, LazyList) for value in row.values()):
            yield f"{_encode(row)}\n"
            continue
        for at, (name, value) in enumerate(row.items()):
            yield f"{',' if at else '{'}{_encode(name)}:"
            yield from array(value) if isinstance(value, LazyList) else [_encode(value)]
        yield "}\n"


def array(items: Iterable[Any]) -> Iterator[str]:
    yield "["
    yield from (f"{',' if at else ''}{_encode(item)}" for at, item in enumerate(items))
    yield "]"
