"""Matching a checkpoint's pages with its parent's. It all blocks.

Pages move about in gVisor's file from one checkpoint to the next, so the memory volume does not follow its order. It is
a set of slots, in which a page stays for as long as some page of the guest has those contents.
"""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from storage.sectors import SECTOR, Delta, Numbers, Rows, batches, read_rows
from vmm.machine import PAGE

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


def gather(memory: int, slots: Numbers, target: BinaryIO) -> PageTable:
    """Write a file of pages from a file that holds their volume."""
    fingerprints = np.empty(len(slots), np.uint64)
    for piece in batches(np.arange(len(slots)), _PIECE):
        target.write((rows := read_rows(memory, slots[piece], PAGE)).data)
        fingerprints[piece] = _fingerprints(rows)
    return PageTable(slots, fingerprints)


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


class PageChanges:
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
