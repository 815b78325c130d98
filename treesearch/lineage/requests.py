"""An agent's calls to its model, each stored as what it changes in an earlier one on its path.

A call holds the agent's whole history, so whole calls would take room that grows as depth squared. Agents leave the
start of that history alone, for their provider's cache, and so a shared start and end catch nearly all of it.
"""

import json
from bisect import bisect_left
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from pydantic import BaseModel, NonNegativeInt, ValidationError
from pydantic_core import to_json

from treesearch.lineage.database import Row
from treesearch.lineage.large_values import unpacked
from treesearch.models.actions import Observation

_CANDIDATES = 16
"""Ancestors to choose among, since an agent may make other calls between two of one conversation."""
_CACHE_BYTES = 64 << 20
_PIECE = 1 << 14
_MARK = '"request_delta":'

Fields = dict[str, str]
"""The JSON of each of a call's fields."""


class _RequestDelta(BaseModel):
    up: NonNegativeInt
    """How many levels above is the node whose call it changes. With 0, it changes an empty one."""
    fields: dict[str, tuple[NonNegativeInt, str, NonNegativeInt]]
    """How many characters each keeps of its start, what follows those, and how many it keeps of its end."""

    @classmethod
    def between(cls, up: int, old: Fields, new: Fields) -> "_RequestDelta":
        return cls(up=up, fields={name: _edit(old.get(name, ""), text) for name, text in new.items()})

    def apply(self, old: Fields) -> Fields:
        return {name: _edited(old.get(name, ""), *edit) for name, edit in self.fields.items()}

    @property
    def size(self) -> int:
        return sum(len(text) for _, text, _ in self.fields.values())


class _StoredObservation(BaseModel):
    request_delta: _RequestDelta


@dataclass
class RequestDeltas:
    read: Callable[[str], Row | None]
    """A node's `parent`, `observation` and `packed_observation`."""

    def __post_init__(self) -> None:
        self._cache: dict[tuple[str, str], Fields] = {}
        self._cached_bytes = 0

    def dump(self, tree: str, parent: str | None, seen: Observation) -> str:
        """The JSON to store for a child of `parent`."""
        if seen.request is None:
            return seen.model_dump_json(exclude={"request", "request_path"})
        new = {name: to_json(value).decode() for name, value in seen.request.items()}
        best = _RequestDelta.between(0, {}, new)
        whole = best.size
        for up in range(1, _CANDIDATES + 1):
            if not parent or best.size < whole / 8:
                break
            best = min(best, _RequestDelta.between(up, self._fields(tree, parent), new), key=lambda delta: delta.size)
            parent = self._above(parent, 1)
        return f"{seen.model_dump_json(exclude={'request'})[:-1]},{_MARK}{best.model_dump_json()}}}"

    def whole(self, row: Row) -> str:
        """The observation's JSON with its request, from a row that has it unpacked."""
        text: str = row["observation"]
        if _MARK not in text:
            return text
        fields = self._fields(row["tree"], row["id"])
        request = f"{{{','.join(f'{json.dumps(name)}:{value}' for name, value in fields.items())}}}"
        rest = {name: value for name, value in json.loads(text).items() if name != "request_delta"}
        with suppress(ValueError):  # Anyone may have written an archive.
            Observation.model_validate_json(found := f'{json.dumps(rest)[:-1]},"request":{request}}}')
            return found
        return json.dumps(rest)

    def _fields(self, tree: str, node: str | None) -> Fields:
        """There are none if the node has no call."""
        chain: list[tuple[str, _RequestDelta]] = []
        while node and (tree, node) not in self._cache and (delta := self._delta(node)):
            chain.append((node, delta))
            node = self._above(node, delta.up) if delta.up else None
        fields = self._cache.get((tree, node or ""), {})
        for node, delta in reversed(chain):
            self._remember((tree, node), fields := delta.apply(fields))
        return fields

    def _delta(self, node: str) -> _RequestDelta | None:
        if (row := self.read(node)) and _MARK in (text := unpacked(row["packed_observation"], row["observation"])):
            with suppress(ValidationError):
                return _StoredObservation.model_validate_json(text).request_delta
        return None

    def _above(self, node: str | None, levels: int) -> str | None:
        for _ in range(min(levels, _CANDIDATES)):
            node = row["parent"] if node and (row := self.read(node)) else None
        return node

    def _remember(self, key: tuple[str, str], fields: Fields) -> None:
        self._cache[key] = fields
        self._cached_bytes += _size(fields)
        while self._cached_bytes > _CACHE_BYTES:
            self._cached_bytes -= _size(self._cache.pop(next(iter(self._cache))))


def _size(fields: Fields) -> int:
    return 200 + sum(100 + len(name) + len(text) for name, text in fields.items())


def _edit(old: str, new: str) -> tuple[int, str, int]:
    start = _shared(old, new)
    end = _shared(old[start:][::-1], new[start:][::-1])
    return start, new[start : len(new) - end], end


def _edited(old: str, start: int, middle: str, end: int) -> str:
    return old[:start] + middle + old[max(start, len(old) - end) :]


def _shared(one: str, other: str) -> int:
    """The length of their common start. It is found by comparing whole slices, since the event loop is waiting."""
    length = min(len(one), len(other))
    at = next((at for at in range(0, length, _PIECE) if one[at : at + _PIECE] != other[at : at + _PIECE]), length)
    ends = range(at + 1, min(at + _PIECE, length) + 1)
    return at + bisect_left(ends, True, key=lambda end: one[at:end] != other[at:end])
