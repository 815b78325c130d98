"""gVisor's checkpoints in the store. It all blocks.

A checkpoint is a file of pages and a few small files. Pages move about in that file from one checkpoint to the next, so
the memory volume does not follow its order. It is a set of slots, in which a page stays for as long as some page of the
guest has those contents. The manifest's state blob holds the small files, and the slot of each page in turn.
"""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import msgpack
import numpy as np
import zstandard
from numpy.typing import NDArray
from pydantic import BaseModel, Field

from storage.errors import BrokenBlob
from storage.maps import Volume
from storage.sectors import SECTOR, Delta, Numbers, Rows, batches, read_rows
from storage.store import BlobPin
from storage.volumes import Volumes
from vmm.machine import PAGE, MachineError

PAGES = "pages.img"
MAX_STATE_BYTES = 2 << 30
"""Before compression. Each file that a guest has touched takes about a kilobyte."""

_PER_PAGE = PAGE // SECTOR
# In pages. Fresh memory costs more than the copying does, so these are small enough for the allocator to reuse.
_PIECE, _LAYER = 256, 4096
_WEIGHTS = np.frombuffer(os.urandom(PAGE), np.uint64).reshape(_PER_PAGE, -1) | np.uint64(1)

Fingerprints = NDArray[np.uint64]


@dataclass(frozen=True)
class PageTable:
    """For each page of a checkpoint's file."""

    slots: Numbers
    fingerprints: Fingerprints
    """These only suggest which pages are equal. The bytes are always compared."""

    @property
    def size(self) -> int:
        return len(self.slots) * PAGE


NO_PAGES = PageTable(np.zeros(0, np.int64), np.zeros(0, np.uint64))


class _StateBlob(BaseModel):
    format: Literal[1] = 1
    files: dict[Annotated[str, Field(pattern=r"^[a-z_]{1,64}\.img$")], bytes]
    slots: bytes
    """Each less the one before it, as 32-bit little-endian integers, so that a run compresses to nothing."""


@dataclass(frozen=True)
class Stored:
    table: PageTable
    memory: Volume
    state: str
    changed_bytes: int


def store(volumes: Volumes, pin: BlobPin, folder: Path, memory: Volume, parent: Path, before: PageTable) -> Stored:
    """Store the checkpoint in `folder` over the one in `parent`, which `memory` holds."""
    with (folder / PAGES).open("rb") as file, (parent / PAGES).open("rb") as earlier:
        if (size := os.fstat(file.fileno()).st_size) > memory.size:
            raise MachineError(f"the guest's processes and files take over the {memory.size >> 20} MiB that it has")
        change = _Change(earlier.fileno(), before, file.fileno(), size // PAGE)
        memory, changed = volumes.write(pin, memory, change.deltas())
    table = change.table
    files = {path.name: path.read_bytes() for path in sorted(folder.iterdir()) if path.name != PAGES}
    state = _StateBlob(files=files, slots=np.diff(table.slots, prepend=0).astype("<i4").tobytes())
    packed = msgpack.packb(state.model_dump())
    if len(packed) > MAX_STATE_BYTES:
        raise MachineError(f"gVisor's record of the guest's files and processes is over {MAX_STATE_BYTES >> 30} GiB")
    return Stored(table, memory, pin.put([zstandard.compress(packed, 1)]), changed)


def load(volumes: Volumes, state: str, memory: int, folder: Path) -> PageTable:
    """Fill a folder with a checkpoint, from its state blob and a file that holds its memory volume."""
    files, slots = _parse(state, volumes.store.read(state), os.fstat(memory).st_size // PAGE)
    volumes.store.space.require(len(slots) * PAGE, len(slots) * PAGE)
    for name, content in files.items():
        (folder / name).write_bytes(content)
    fingerprints = np.empty(len(slots), np.uint64)
    with (folder / PAGES).open("wb") as file:
        for piece in batches(np.arange(len(slots)), _PIECE):
            file.write((rows := read_rows(memory, slots[piece], PAGE)).data)
            fingerprints[piece] = _fingerprints(rows)
    return PageTable(slots, fingerprints)


def _parse(digest: str, blob: bytes, most_slots: int) -> tuple[dict[str, bytes], Numbers]:
    try:
        if not 0 < zstandard.frame_content_size(blob) <= MAX_STATE_BYTES:
            raise ValueError("it is too large")
        state = _StateBlob.model_validate(msgpack.unpackb(zstandard.decompress(blob)))
        slots = np.cumsum(np.frombuffer(state.slots, "<i4"), dtype=np.int64)
        if not (0 < len(slots) <= most_slots and slots.min() >= 0 and slots.max() < most_slots):
            raise ValueError("it names pages outside the guest's memory")
    except (ValueError, TypeError, zstandard.ZstdError, msgpack.UnpackException) as error:
        raise BrokenBlob(digest, "is not a gVisor checkpoint in a format that this version reads") from error
    return state.files, slots


def _sector_fingerprints(rows: Rows) -> Fingerprints:
    """A row for each page. Equal sectors have equal values only at the same place in a page."""
    values: Fingerprints = np.einsum("ijk,jk->ij", rows.view(np.uint64).reshape(-1, *_WEIGHTS.shape), _WEIGHTS)
    return values


def _fingerprints(rows: Rows) -> Fingerprints:
    values: Fingerprints = _sector_fingerprints(rows).sum(axis=1)
    return values


def _equal(one: Rows, other: Rows) -> NDArray[np.bool_]:
    same: NDArray[np.bool_] = (one.view(np.uint64) == other.view(np.uint64)).all(axis=1)
    return same


class _Index:
    def __init__(self, fingerprints: Fingerprints) -> None:
        self._known, self._places = np.unique(fingerprints, return_index=True)

    def find(self, wanted: Fingerprints) -> Numbers:
        """A place that has each, or -1."""
        if not len(self._known):
            return np.full(len(wanted), -1)
        at = np.searchsorted(self._known, wanted).clip(max=len(self._known) - 1)
        return np.where(self._known[at] == wanted, self._places[at], -1)


class _Change:
    """From one file of pages to the next."""

    def __init__(self, earlier: int, before: PageTable, later: int, count: int) -> None:
        self._earlier, self._before, self._later = earlier, before, later
        self.table = table = PageTable(np.full(count, -1), np.empty(count, np.uint64))
        self._keep_slots_of_unchanged()
        unmatched = np.flatnonzero(table.slots < 0)
        twins = self._first_twins(unmatched)
        self._new = new = unmatched[twins == unmatched]
        # An edited page takes the slot of its old self, so that only its changed sectors need storing.
        self._origins = self._find_origins(new)
        edited = self._origins >= 0
        table.slots[new[edited]] = before.slots[self._origins[edited]]
        table.slots[new[~edited]] = np.setdiff1d(np.arange(count), table.slots)[: np.count_nonzero(~edited)]
        table.slots[unmatched] = table.slots[twins]

    def deltas(self) -> Iterator[Delta]:
        """With zeros for the slots that have fallen free, so that no map holds on to what they had."""
        emptied = np.setdiff1d(self._before.slots, self.table.slots)
        slots = np.concatenate((self.table.slots[self._new], emptied))
        sources, origins = (np.pad(each, (0, len(emptied)), constant_values=-1) for each in (self._new, self._origins))
        for layer in batches(np.argsort(slots), _LAYER):
            pages, filled, edited = np.zeros((len(layer), PAGE), np.uint8), sources[layer] >= 0, origins[layer] >= 0
            pages[filled] = read_rows(self._later, sources[layer][filled], PAGE)
            old = read_rows(self._earlier, origins[layer][edited], PAGE)
            changed = np.ones((len(layer), _PER_PAGE), bool)
            changed[edited] = ~_equal(pages[edited].reshape(-1, SECTOR), old.reshape(-1, SECTOR)).reshape(-1, _PER_PAGE)
            sectors = slots[layer][:, None] * _PER_PAGE + np.arange(_PER_PAGE)
            yield Delta(sectors[changed], pages.reshape(-1, _PER_PAGE, SECTOR)[changed])

    def _keep_slots_of_unchanged(self) -> None:
        table, index = self.table, _Index(self._before.fingerprints)
        for piece in batches(np.arange(len(table.slots)), _PIECE):
            rows = read_rows(self._later, piece, PAGE)
            table.fingerprints[piece] = _fingerprints(rows)
            found = (twins := index.find(table.fingerprints[piece])) >= 0
            same = _equal(rows if found.all() else rows[found], read_rows(self._earlier, twins[found], PAGE))
            table.slots[piece[found][same]] = self._before.slots[twins[found][same]]

    def _first_twins(self, pages: Numbers) -> Numbers:
        """For each, the first of them that has the same contents."""
        fingerprints = self.table.fingerprints[pages]
        twins: Numbers = pages[_Index(fingerprints).find(fingerprints)]
        for piece in batches(np.flatnonzero(twins != pages), _PIECE):
            other = piece[~_equal(*(read_rows(self._later, each[piece], PAGE) for each in (pages, twins)))]
            twins[other] = pages[other]
        return twins

    def _find_origins(self, new: Numbers) -> Numbers:
        """For each, the vanished page that shares the most sectors with it, or -1. No two get the same."""
        slots, first = np.unique(self._before.slots, return_index=True)
        gone, origins = np.sort(first[~np.isin(slots, self.table.slots)]), np.full(len(new), -1)
        if not (len(gone) and len(new)):
            return origins
        theirs, ours = _read_sector_fingerprints(self._earlier, gone), _read_sector_fingerprints(self._later, new)
        shared = np.flatnonzero(((places := _Index(theirs).find(ours)) >= 0) & (ours != 0))  # Zeros say nothing.
        pairs, counts = np.unique(shared // _PER_PAGE * len(gone) + places[shared] // _PER_PAGE, return_counts=True)
        pairs = pairs[np.argsort(-counts, kind="stable")]
        for side in (np.floor_divide, np.remainder):
            pairs = pairs[np.sort(np.unique(side(pairs, len(gone)), return_index=True)[1])]
        origins[pairs // len(gone)] = gone[pairs % len(gone)]
        return origins


def _read_sector_fingerprints(file: int, pages: Numbers) -> Fingerprints:
    return np.concatenate([_sector_fingerprints(read_rows(file, each, PAGE)) for each in batches(pages, _PIECE)], None)
