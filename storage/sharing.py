"""Finding the sectors of a change that some layer holds already, so that the map can point there."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from storage.errors import StorageError
from storage.fingerprints import LayerName, RecentLayers, Source, fingerprints, likeliest
from storage.formats.lsmt import Layer
from storage.formats.map_pack import REACH
from storage.maps import Extents, MapCache, Volume
from storage.sectors import Delta, Numbers, Rows, batches, groups
from storage.store import BlobPin

_WORTH_A_SEARCH = 1536
"""Sectors. A smaller change is stored as it is, and not remembered."""
_WORTH_A_LAYER = 64
"""Sectors. Fewer do not pay for opening one more layer at every restore."""
_MIN_SHARE = 1 / 8
"""Of a layer that is borrowed. It stays whole for as long as its borrower does, so this bounds what a prune leaves."""
_MAX_REPEATS = 8
"""A sector that one change has more often is a fill, which would need a slot each time. Compression does better."""
_COPIED_LAYERS, _BORROWED_LAYERS = 8, 4
"""The most that one change points into."""
_READ_AT_ONCE = 4096


class Copied(NamedTuple):
    """Where a change may have been copied from: a volume of the parent's, and a call that says what was read of it."""

    volume: Volume
    sectors: Callable[[], Numbers]


class Placement:
    """Where each sector of one delta is to be found: in its `own` layer, which is the first, or in another."""

    def __init__(self, delta: Delta) -> None:
        self.delta, self.own = delta, LayerName()
        self.layers = [self.own]
        self._owners, self._displacements = np.zeros((2, len(delta.sectors)), np.int64)

    def share(self, rows: Numbers, layer: LayerName, sectors: Numbers) -> None:
        """Those rows of the delta are at those sectors of a layer."""
        if layer not in self.layers:
            self.layers.append(layer)
        self._owners[rows], self._displacements[rows] = self.layers.index(layer), sectors - self.delta.sectors[rows]

    def rest(self) -> Delta:
        """What its own layer must hold."""
        own = self._owners | self._displacements == 0
        return self.delta if own.all() else Delta(self.delta.sectors[own], self.delta.data[own])

    def runs(self, first_owner: int) -> Numbers:
        """The starts, ends, owners and displacements of its stretches."""
        sectors, owners, moved = self.delta.sectors, self._owners, self._displacements
        breaks = (sectors[1:] != sectors[:-1] + 1) | (owners[1:] != owners[:-1]) | (moved[1:] != moved[:-1])
        first = np.flatnonzero(np.concatenate(([True], breaks)))
        last = np.concatenate((first[1:], [len(sectors)])) - 1
        return np.array((sectors[first], sectors[last] + 1, owners[first] + first_owner, moved[first]))


class Sharing:
    """The search for one write. A pin without a scope shares nothing."""

    def __init__(self, pin: BlobPin, recent: RecentLayers, maps: MapCache, copied: Copied | None) -> None:
        self._pin, self._store, self._recent, self._maps, self._copied = pin, pin.store, recent, maps, copied

    def place(self, delta: Delta) -> Placement:
        """Others may wait for the result's own layer, so the caller must write it at once, or `settle` it."""
        placement, scope = Placement(delta), self._pin.scope
        if scope is None or len(delta.sectors) < _WORTH_A_SEARCH:
            return placement
        keys = fingerprints(delta.data)
        left = _worth_sharing(keys)
        unshareable = np.count_nonzero(keys) - len(left)
        # The parent needs these sectors too, which keeps them from collection without a pin.
        for source in likeliest(self._copied_sources, keys[left], _COPIED_LAYERS):
            found, sectors = self._matches(source, delta, left, keys)
            if _enough(sectors):
                placement.share(left[found], source.name, sectors)
                left = np.delete(left, found)
        for source in likeliest(self._recent.of(scope), keys[left], _BORROWED_LAYERS):
            pinned = source.name.done() and source.name.result() in self._pin.digests
            least = 0 if pinned else source.size * _MIN_SHARE
            if not _enough(source.find(keys[left])[1], least):
                continue
            found, sectors = self._matches(source, delta, left, keys)
            if _enough(sectors, least) and self._pin.borrow(str(source.name.result())):
                placement.share(left[found], source.name, sectors)
                left = np.delete(left, found)
                self._recent.note(scope, source)
            else:
                self._recent.forget(scope, source)
        if len(left) >= _WORTH_A_LAYER:
            distinct, shared = _share_repeats(placement, left, keys)
            size = int(unshareable + len(left) - shared)
            self._recent.note(scope, Source(placement.own, keys[distinct], delta.sectors[distinct], size))
        return placement

    def _matches(self, source: Source, delta: Delta, rows: Numbers, keys: Numbers) -> tuple[Numbers, Numbers]:
        """The positions in `rows` whose bytes the layer has, and its sector for each.

        There are none if it is gone, damaged or on another host.
        """
        found, sectors = source.find(keys[rows])
        equal = np.zeros(len(found), bool)
        if len(found) >= _WORTH_A_LAYER and (digest := source.name.result()) and self._store.size(digest):
            try:
                for part in batches(np.argsort(sectors), _READ_AT_ONCE):
                    equal[part] = _equal(delta, rows[found[part]], sectors[part], self._read(digest, sectors[part]))
            except (StorageError, OSError):
                equal[:] = False
        return found[equal], sectors[equal]

    @cached_property
    def _copied_sources(self) -> list[Source]:
        if self._copied and len(sectors := self._copied.sectors()) >= _WORTH_A_LAYER:
            with suppress(StorageError, OSError):
                return list(self._index(self._maps.get().locate(self._copied.volume, sectors)))
        return []

    def _index(self, read: Extents) -> Iterator[Source]:
        for owner, members in groups(read.owners):
            digest, sectors = read.layers[owner], read.starts[members] + read.displacements[members]
            if not digest or len(sectors) < _WORTH_A_LAYER or not self._store.size(digest):
                continue
            # A third-party layer may be huge, and a restore elsewhere would have to fetch it.
            if self._store.use_layer(digest, lambda layer: layer.hashed):
                parts = batches(sectors, _READ_AT_ONCE)
                keys = np.concatenate([fingerprints(self._read(digest, part)) for part in parts])
                order, name = np.argsort(keys, kind="stable"), LayerName()
                name.set_result(digest)
                yield Source(name, keys[order], sectors[order], len(sectors))

    def _read(self, digest: str, sectors: Numbers) -> Rows:
        return self._store.use_layer(digest, partial(Layer.read, sectors=sectors))


def _share_repeats(placement: Placement, rows: Numbers, keys: Numbers) -> tuple[Numbers, int]:
    """Point the rows that repeat an earlier one to that. Returns the first row with each key, and how many repeat."""
    delta, (starts, counts) = placement.delta, _repeats(keys[rows])
    distinct = np.minimum.reduceat(rows, starts)
    repeats = rows != (firsts := np.repeat(distinct, counts))
    if repeats.sum() < _WORTH_A_LAYER:
        return distinct, 0
    rows, firsts = rows[repeats], firsts[repeats]
    equal = _equal(delta, rows, delta.sectors[firsts], delta.data[firsts])
    placement.share(rows[equal], placement.own, delta.sectors[firsts[equal]])
    return distinct, int(equal.sum())


def _worth_sharing(keys: Numbers) -> Numbers:
    """The rows that are neither zeros nor a fill, in the order of their keys."""
    order = np.argsort(keys)
    _, counts = _repeats(keys[order])
    rows: Numbers = order[np.repeat(counts <= _MAX_REPEATS, counts) & (keys[order] != 0)]
    return rows


def _repeats(keys: Numbers) -> tuple[Numbers, Numbers]:
    """Where each distinct one of the sorted keys starts, and how often it comes."""
    starts = np.flatnonzero(np.concatenate(([True], keys[1:] != keys[:-1])))
    return starts, np.diff(starts, append=len(keys))


def _enough(sectors: Numbers, least_distinct: float = 0) -> bool:
    """The repeats of one sector must be side by side."""
    return len(sectors) >= _WORTH_A_LAYER and len(_repeats(sectors)[0]) >= least_distinct


def _equal(delta: Delta, rows: Numbers, sectors: Numbers, stored: Rows) -> np.ndarray:
    """Which of those rows are the same as what is `stored` at those sectors, and near enough for a map to say so."""
    same: np.ndarray = (delta.data[rows].view(np.int64) == stored.view(np.int64)).all(axis=1)
    same &= abs(sectors - delta.sectors[rows]) < REACH
    return same
