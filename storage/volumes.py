"""Reading and writing volumes: maps and layers put together."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import numpy as np

from storage import linux
from storage.formats.lsmt import Layer, encode
from storage.maps import Extents, MapCache, Volume
from storage.sectors import BATCH, SECTOR, Delta, Numbers, Rows, batches, groups, nonzero, spans, to_runs, write_all
from storage.space import allocated
from storage.store import BlobPin, Store

_LAYERS_AT_ONCE = 3
_WORTH_A_THREAD = 8192
_COPIED_AT_ONCE = 8192
"""Few enough sectors for their buffers to be reused: fresh memory costs more than the copying does."""
_PER_BLOCK = 8
_PUNCH_FROM = 256
"""A range of zeros at least this many sectors long becomes a hole, in place of being written."""
_USUAL_IMAGE = 128 << 20
"""Any fork may need an image of this size, so only what one takes beyond it must leave room for others."""


class Volumes:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.maps = MapCache(store)

    def write(self, pin: BlobPin, volume: Volume, deltas: Iterable[Delta]) -> tuple[Volume, int]:
        """Store ascending deltas, a layer each, over a volume. Returns the new volume and the bytes that changed."""
        runs: list[tuple[Numbers, Numbers]] = []
        layers: list[str | None] = []
        writing: deque[Future[str]] = deque()

        def put(delta: Delta) -> str:
            return pin.put(encode(volume.size, delta))

        # Hashing and writing one large delta overlap with reading the next.
        with ThreadPoolExecutor(_LAYERS_AT_ONCE) as pool:
            for delta in deltas:
                if not len(delta.sectors):
                    continue
                runs.append(to_runs(delta.sectors))
                if writing or len(delta.sectors) > _WORTH_A_THREAD:
                    writing.append(pool.submit(put, delta))
                else:
                    layers.append(put(delta))
                if len(writing) == _LAYERS_AT_ONCE:
                    layers.append(writing.popleft().result())
            layers += [future.result() for future in writing]
        if not layers:
            return volume, 0
        starts, ends = np.concatenate(runs, axis=1)
        owners = np.repeat(np.arange(len(runs)), [len(run[0]) for run in runs])
        changed = self.maps.get().update(pin, volume, Extents(starts, ends, owners, layers))
        return changed, int((ends - starts).sum()) * SECTOR

    def stack(self, pin: BlobPin, volume: Volume, digest: str) -> Volume:
        """Put a layer that is already in the store, such as a third-party one, on top of a volume."""
        starts, ends = self.store.use_layer(digest, lambda layer: (layer.starts, layer.ends))
        return self.maps.get().update(pin, volume, Extents(starts, ends, np.zeros_like(starts), [digest]))

    def read(self, volume: Volume, start: int, end: int, ahead: int = 0) -> Rows:
        """The sectors from `start` up to `end`, and up to `ahead` more for as long as they need no other layer."""
        starts, _, owners, layers = extents = self.maps.get().diff(Volume(volume.size), volume, start, end + ahead)
        if ahead:
            needed = np.zeros(len(layers), bool)
            needed[owners[starts < end]] = True
            end = int(starts[~needed[owners]].min(initial=end + ahead))
        sectors, owners = extents.by_sector(starts < end)
        data = np.zeros((end - start, SECTOR), np.uint8)
        for owner, members in groups(owners):
            data[sectors[members] - start] = self._from_layer(layers[owner], sectors[members])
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
        starts, ends, owners, layers = extents = self.maps.get().diff(old, new)
        self.store.prefetch(filter(None, layers))
        holes = np.array([layer is None for layer in layers], bool)[owners] & (ends - starts >= _PUNCH_FROM)
        for start, end in zip(starts[holes].tolist(), ends[holes].tolist(), strict=True):
            punch(descriptor, start * SECTOR, (end - start) * SECTOR)
        sectors, owners = extents.by_sector(~holes)
        usual = allocated(descriptor) + _USUAL_IMAGE
        for owner, members in groups(owners):
            for batch in batches(sectors[members], _COPIED_AT_ONCE):
                self.store.space.require(allocated(descriptor) - usual)
                data = self._from_layer(layers[owner], batch)
                for start, rows in spans(batch):
                    write_all(descriptor, data[rows].data, start * SECTOR)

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
