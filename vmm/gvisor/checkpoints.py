"""gVisor's checkpoints in the store. It all blocks.

A checkpoint is a file of pages and a few small files. Pages move about in that file from one checkpoint to the next, so
the memory volume does not follow its order. It is a set of slots, in which a page stays for as long as some page of the
guest has those contents. The manifest's state blob holds the small files, and the slot of each page in turn.
"""

import os
import re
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

_NAME = re.compile(r"[a-z_]{1,64}\.img")
_PER_PAGE = PAGE // SECTOR
# In pages. Fresh memory costs more than the copying does, so these are small enough for the allocator to reuse.
_PIECE, _LAYER = 256, 4096
_WEIGHTS = np.frombuffer(os.urandom(PAGE), np.uint64) | np.uint64(1)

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


class _State(BaseModel):
    format: Literal[1] = 1
    files: dict[Annotated[str, Field(pattern=f"^{_NAME.pattern}$")], bytes]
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
        pages, count = file.fileno(), os.fstat(file.fileno()).st_size // PAGE
        if count * PAGE > memory.size:
            raise MachineError(f"the guest's processes and files take over the {memory.size >> 20} MiB that it has")
        table = _match(pages, count, earlier.fileno(), before)
        new = _place(pages, table, before)
        memory, changed = volumes.write(pin, memory, _deltas(pages, table, before, new))
    files = {path.name: path.read_bytes() for path in sorted(folder.iterdir()) if path.name != PAGES}
    state = _State(files=files, slots=np.diff(table.slots, prepend=0).astype("<i4").tobytes())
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
        state = _State.model_validate(msgpack.unpackb(zstandard.decompress(blob)))
        slots = np.cumsum(np.frombuffer(state.slots, "<i4"), dtype=np.int64)
        if not (0 < len(slots) <= most_slots and slots.min() >= 0 and slots.max() < most_slots):
            raise ValueError("it names pages outside the guest's memory")
    except (ValueError, TypeError, zstandard.ZstdError, msgpack.UnpackException) as error:
        raise BrokenBlob(digest, "is not a gVisor checkpoint in a format that this version reads") from error
    return state.files, slots


def _fingerprints(rows: Rows) -> Fingerprints:
    return rows.view(np.uint64) @ _WEIGHTS


def _equal(one: Rows, other: Rows) -> NDArray[np.bool_]:
    same: NDArray[np.bool_] = (one.view(np.uint64) == other.view(np.uint64)).all(axis=1)
    return same


def _match(pages: int, count: int, earlier: int, before: PageTable) -> PageTable:
    """A page that the parent has too gets its slot there, and any other gets -1."""
    table = PageTable(np.full(count, -1), np.empty(count, np.uint64))
    known, places = np.unique(before.fingerprints, return_index=True)
    for piece in batches(np.arange(count), _PIECE):
        rows = read_rows(pages, piece, PAGE)
        table.fingerprints[piece] = fingerprints = _fingerprints(rows)
        if len(known):
            twins = places[np.searchsorted(known, fingerprints).clip(max=len(known) - 1)]
            likely = before.fingerprints[twins] == fingerprints
            same = _equal(rows if likely.all() else rows[likely], read_rows(earlier, twins[likely], PAGE))
            table.slots[piece[likely][same]] = before.slots[twins[likely][same]]
    return table


def _place(pages: int, table: PageTable, before: PageTable) -> Numbers:
    """Give the unmatched pages the lowest slots that are free, one for each content. Returns a page for each slot."""
    unmatched = np.flatnonzero(table.slots < 0)
    _, first, group = np.unique(table.fingerprints[unmatched], return_index=True, return_inverse=True)
    twins = unmatched[first[group]]
    for piece in batches(np.flatnonzero(twins != unmatched), _PIECE):
        other = piece[~_equal(read_rows(pages, unmatched[piece], PAGE), read_rows(pages, twins[piece], PAGE))]
        twins[other] = unmatched[other]
    new = unmatched[twins == unmatched]
    table.slots[new] = np.setdiff1d(np.arange(len(table.slots)), table.slots)[: len(new)]
    table.slots[unmatched] = table.slots[twins]
    return new


def _deltas(pages: int, table: PageTable, before: PageTable, new: Numbers) -> Iterator[Delta]:
    """The new pages, and zeros for the slots that have fallen free, so that no map holds on to what they had."""
    emptied = np.setdiff1d(before.slots, table.slots)
    slots, sources = np.concatenate((table.slots[new], emptied)), np.concatenate((new, np.full(len(emptied), -1)))
    for layer in batches(np.argsort(slots), _LAYER):
        rows, filled = np.zeros((len(layer), PAGE), np.uint8), sources[layer] >= 0
        rows[filled] = read_rows(pages, sources[layer][filled], PAGE)
        yield Delta((slots[layer][:, None] * _PER_PAGE + np.arange(_PER_PAGE)).reshape(-1), rows.reshape(-1, SECTOR))
