"""An index from the contents of sectors to where they may be stored.

A fingerprint only says where to look. Whoever finds one compares the bytes, so it need not resist a guest.
"""

import threading
from collections import OrderedDict
from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np

from storage.sectors import SECTOR, Numbers, Rows

_LAYERS_PER_SCOPE = 64
_INDEX_BYTES = 64 << 20
"""Enough for 2 GiB of layers."""
_SOURCE_OVERHEAD = 2048
_SAMPLE = 256
_FACTORS = np.random.default_rng().integers(0, 1 << 63, SECTOR // 8) | 1

LayerName = Future[str | None]
"""The digest of a layer that may still be being written, since siblings are captured together. None if it never was."""


def settle(name: LayerName) -> None:
    """Let no one wait for a layer that is not coming."""
    if not name.done():
        name.set_result(None)


def fingerprints(data: Rows) -> Numbers:
    """One for each sector. Zeros have 0."""
    keys: Numbers = np.einsum("ij,j->i", np.ascontiguousarray(data).view(np.int64), _FACTORS)
    return keys


@dataclass(frozen=True, eq=False)
class Source:
    """Sectors of one layer, in the order of their fingerprints."""

    name: LayerName
    keys: Numbers
    sectors: Numbers
    size: int
    """All the sectors that it has data for."""

    @property
    def bytes(self) -> int:
        return self.keys.nbytes + self.sectors.nbytes + _SOURCE_OVERHEAD

    def find(self, keys: Numbers) -> tuple[Numbers, Numbers]:
        """The positions of those keys that it has, and its sector for each."""
        at = self.keys.searchsorted(keys).clip(max=len(self.keys) - 1)
        found = np.flatnonzero(self.keys[at] == keys)
        return found, self.sectors[at[found]]


def likeliest(sources: list[Source], keys: Numbers, most: int) -> list[Source]:
    """Those that have the most of a sample of the keys."""
    sample = keys[:: len(keys) // _SAMPLE + 1]
    hits = {source: count for source in sources if (count := len(source.find(sample)[0]))}
    return sorted(hits, key=lambda source: -hits[source])[:most]


class RecentLayers:
    """The layers that each scope last wrote or shared. It is a cache: one that it names may have been collected."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._scopes: OrderedDict[str, list[Source]] = OrderedDict()
        """Least recently used first, at both levels."""
        self.bytes = 0

    def of(self, scope: str) -> list[Source]:
        with self._lock:
            return list(self._scopes.get(scope, ()))

    def note(self, scope: str, source: Source) -> None:
        with self._lock:
            self._drop(scope, source)
            (sources := self._scopes.setdefault(scope, [])).append(source)
            self._scopes.move_to_end(scope)
            self.bytes += source.bytes
            if len(sources) > _LAYERS_PER_SCOPE:
                self._drop(scope, sources[0])
            while self.bytes > _INDEX_BYTES:
                oldest, sources = next(iter(self._scopes.items()))
                self._drop(oldest, sources[0])

    def forget(self, scope: str, source: Source) -> None:
        with self._lock:
            self._drop(scope, source)

    def _drop(self, scope: str, source: Source) -> None:
        if source in (sources := self._scopes.get(scope, [])):
            sources.remove(source)
            self.bytes -= source.bytes
            if not sources:
                del self._scopes[scope]
