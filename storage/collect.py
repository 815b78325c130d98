"""Giving bytes back: mark through maps, then delete dead blobs and repack layers that are mostly dead."""

from collections.abc import Iterable
from contextlib import suppress

import numpy as np

from storage.errors import BrokenBlob
from storage.formats.lsmt import Layer, Parts, encode
from storage.maps import Volume
from storage.sectors import SECTOR, Delta, Numbers, from_runs
from storage.volumes import Volumes

_REPACK_BELOW = 0.5
_WORTH_REPACKING = 16 << 10


def collect(volumes: Volumes, roots: Iterable[Volume], candidates: set[str], dry_run: bool) -> tuple[int, set[str]]:
    """Free what `roots` do not need of `candidates`. Returns the bytes freed, and the candidates that are gone.

    Call it inside `Store.collecting`. If a root's map cannot be read, nothing is freed.
    """
    store = volumes.store
    needed, ranges = volumes.maps.mark(roots, candidates)
    freed, gone = 0, set()
    for digest in candidates - needed:
        if not store.is_protected(digest):
            freed += store.size(digest) if dry_run else store.delete(digest)
            if not store.is_protected(digest):
                gone.add(digest)
    for digest, used in ranges.items():
        if not store.path(digest).exists():  # A remote source has it, so the cache is free to evict it.
            continue
        # A damaged layer stays as it is, for `check` to report. So does any, if there is no room to repack it.
        with suppress(BrokenBlob, OSError):
            if not store.is_protected(digest) and (parts := _repacked(volumes, digest, np.concatenate(used, axis=1))):
                freed += store.size(digest) - sum(map(len, parts)) if dry_run else store.repack(digest, parts)
    return freed, gone


def _repacked(volumes: Volumes, digest: str, used: Numbers) -> Parts | None:
    def repack(layer: Layer) -> Parts | None:
        if not layer.hashed:  # A third-party layer keeps the digest that its registry knows.
            return None
        sectors = np.unique(from_runs(*np.unique(used, axis=1)))
        live = len(sectors) * SECTOR
        if live > layer.data_size * _REPACK_BELOW or layer.data_size - live < _WORTH_REPACKING:
            return None
        # The note makes these bytes unlike any other layer's, so they can go when the link to them does.
        return encode(layer.size, Delta(sectors, layer.read(sectors)), note=f"part of {digest}")

    return volumes.store.use_layer(digest, repack)
