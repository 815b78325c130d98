"""Reading and writing volumes: maps and layers put together."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import compress

import numpy as np

from storage import linux
from storage.fingerprints import LayerName, RecentLayers, settle
from storage.formats.lsmt import Layer, encode
from storage.maps import Extents, MapCache, Volume
from storage.sectors import BATCH, SECTOR, Delta, Numbers, Rows, batches, groups, nonzero, spans, write_all
from storage.sharing import Copied, Placement, Sharing
from storage.space import allocated
from storage.store import BlobPin, Store

_LAYERS_AT_ONCE = 3
_WORTH_A_THREAD = 8192
_COPIED_AT_ONCE = 8192
"""Few enough sectors for their buffers to be reused: fresh memory costs more than the copying does."""
_WORTH_GATHERING, _WORTH_FETCHING = 2048, 8192
"""Sectors that a move needs of one layer."""
_PER_BLOCK = 8
_PUNCH_FROM = 256
"""A range of zeros at least this many sectors long becomes a hole, in place of being written."""
_USUAL_IMAGE = 128 << 20
"""Any fork may need an image of this size, so only what one takes beyond it must leave room for others."""


class Volumes:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.maps, self.recent = MapCache(store), RecentLayers()

    def write(
        self, pin: BlobPin, volume: Volume, deltas: Iterable[Delta], copied: Copied | None = None
    ) -> tuple[Volume, int]:
        """Store ascending deltas, a layer each, over a volume. Returns the new volume and the bytes that changed.

        If the pin has a scope, the map points to what is stored already: in that scope, or where it was `copied` from.
        """
        sharing = Sharing(pin, self.recent, self.maps, copied)
        runs: list[Numbers] = []
        layers: list[LayerName] = []
        writing: deque[Future[None]] = deque()

        def put(placement: Placement) -> None:
            try:
                # With no layer the map says zeros, so memory that was freed becomes a hole in an image.
                if (rest := placement.rest()).data[:8].any() or rest.data.any():
                    placement.own.set_result(pin.put(encode(volume.size, rest)))
            finally:
                settle(placement.own)

        # Hashing and writing one large delta overlap with reading the next.
        with ExitStack() as last, ThreadPoolExecutor(_LAYERS_AT_ONCE) as pool:
            for delta in deltas:
                if not len(delta.sectors):
                    continue
                last.callback(settle, (placement := sharing.place(delta)).own)
                runs.append(placement.runs(first_owner=len(layers)))
                layers += placement.layers
                if writing or len(delta.sectors) > _WORTH_A_THREAD:
                    writing.append(pool.submit(put, placement))
                else:
                    put(placement)
                if len(writing) == _LAYERS_AT_ONCE:
                    writing.popleft().result()
            for future in writing:
                future.result()
        if not runs:
            return volume, 0
        starts, ends, owners, displacements = np.concatenate(runs, axis=1)
        changes = Extents(starts, ends, owners, [layer.result() for layer in layers], displacements)
        return self.maps.get().update(pin, volume, changes), int((ends - starts).sum()) * SECTOR

    def stack(self, pin: BlobPin, volume: Volume, digest: str) -> Volume:
        """Put a layer that is already in the store, such as a third-party one, on top of a volume."""
        starts, ends = self.store.use_layer(digest, lambda layer: (layer.starts, layer.ends))
        zeros = np.zeros_like(starts)
        return self.maps.get().update(pin, volume, Extents(starts, ends, zeros, [digest], zeros))

    def read(self, volume: Volume, start: int, end: int, ahead: int = 0) -> Rows:
        """The sectors from `start` up to `end`, and up to `ahead` more for as long as they need no other layer."""
        starts, _, owners, layers, _ = extents = self.maps.get().diff(Volume(volume.size), volume, start, end + ahead)
        if ahead:
            needed = np.zeros(len(layers), bool)
            needed[owners[starts < end]] = True
            end = int(starts[~needed[owners]].min(initial=end + ahead))
        sectors, owners, sources = extents.by_sector(starts < end)
        data = np.zeros((end - start, SECTOR), np.uint8)
        for owner, members in groups(owners):
            data[sectors[members] - start] = self._from_layer(layers[owner], sources[members])
        return data

    def deltas(self, volume: Volume) -> Iterator[Delta]:
        """All of a volume but its blank 4 KiB blocks, ascending."""
        for start in range(0, total := volume.size // SECTOR, BATCH):
            end = min(start + BATCH, total)
            if len(self.maps.get().diff(Volume(volume.size), volume, start, end).starts):
                data = self.read(volume, start, end)
                if (used := np.repeat(nonzero(data.reshape(-1, _PER_BLOCK * SECTOR)), _PER_BLOCK)).any():
                    yield Delta(start + np.flatnonzero(used), data[used])

    def rebase(self, descriptor: int, old: Volume, new: Volume) -> None:
        """Turn a file that holds `old` into one that holds `new`, writing only where their maps differ."""
        starts, ends, owners, layers, displacements = extents = self.maps.get().diff(old, new)
        # A few pages that the guest had read from its disk are no reason to fetch a whole layer of it.
        wanted = np.bincount(owners, np.where(displacements, ends - starts, _WORTH_FETCHING)) >= _WORTH_FETCHING
        self.store.prefetch(filter(None, compress(layers, wanted)))
        holes = np.array([layer is None for layer in layers], bool)[owners] & (ends - starts >= _PUNCH_FROM)
        for start, end in zip(starts[holes].tolist(), ends[holes].tolist(), strict=True):
            punch(descriptor, start * SECTOR, (end - start) * SECTOR)
        sectors, owners, sources = extents.by_sector(~holes)
        usual = allocated(descriptor) + _USUAL_IMAGE
        # Sharing interleaves large layers, so those are written together, in fewer calls. A small one is read but once.
        small = np.bincount(owners)[owners] < _WORTH_GATHERING
        buffer = np.empty((min(len(sectors), _COPIED_AT_ONCE), SECTOR), np.uint8)
        for _, together in groups(np.where(small, owners, -1)):
            for batch in batches(together, _COPIED_AT_ONCE):
                self.store.space.require(allocated(descriptor) - usual)
                for owner, members in groups(owners[batch]):
                    buffer[members] = self._from_layer(layers[owner], sources[batch[members]])
                for start, rows in spans(sectors[batch]):
                    write_all(descriptor, buffer[rows].data, start * SECTOR)

    def _from_layer(self, digest: str | None, sectors: Numbers) -> Rows:
        if not digest:
            return np.zeros((len(sectors), SECTOR), np.uint8)
        return self.store.use_layer(digest, partial(Layer.read, sectors=sectors))


def punch(descriptor: int, offset: int, length: int) -> None:
    keep_size_and_punch_hole = 3
    try:
        linux.call("fallocate", descriptor, keep_size_and_punch_hole, offset, length)
    except OSError:  # Some network file systems have no holes.
        for at in range(offset, offset + length, BATCH * SECTOR):
            write_all(descriptor, bytes(min(BATCH * SECTOR, offset + length - at)), at)
