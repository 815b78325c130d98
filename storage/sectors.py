"""Sets of sectors as numpy arrays, so that no step loops over them in Python."""

import errno
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

SECTOR = 512
BATCH = 65536
"""Sectors handled at once (32 MiB). It bounds both memory use and a layer's index."""

Numbers = NDArray[np.int64]
Rows = NDArray[np.uint8]


class Delta(NamedTuple):
    """New contents for some sectors: sorted, distinct numbers, and a row of `data` for each."""

    sectors: Numbers
    data: Rows


def to_runs(numbers: Numbers) -> tuple[Numbers, Numbers]:
    """The starts and ends of the consecutive stretches in sorted `numbers`."""
    if not len(numbers):
        return numbers, numbers
    breaks = np.flatnonzero(numbers[1:] != numbers[:-1] + 1)
    return np.concatenate((numbers[:1], numbers[breaks + 1])), np.concatenate((numbers[breaks], numbers[-1:])) + 1


def from_runs(starts: Numbers, ends: Numbers) -> Numbers:
    lengths = ends - starts
    shifts: Numbers = np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)
    return shifts + np.arange(len(shifts))


def covered(starts: Numbers, ends: Numbers) -> Numbers:
    """The sorted, distinct numbers in ranges that may overlap."""
    starts, ends = np.sort(starts), np.sort(ends)
    starts[1:] = np.maximum(starts[1:], ends[:-1])
    return from_runs(starts, ends)


def spans(numbers: Numbers) -> Iterator[tuple[int, slice]]:
    """Each consecutive stretch's first number, and where the stretch lies in `numbers`."""
    starts, ends = to_runs(numbers)
    position = 0
    for start, length in zip(starts.tolist(), (ends - starts).tolist(), strict=True):
        yield start, slice(position, position := position + length)


def batches(numbers: Numbers, size: int = BATCH) -> Iterator[Numbers]:
    return (numbers[at : at + size] for at in range(0, len(numbers), size))


def groups(keys: Numbers) -> Iterator[tuple[int, Numbers]]:
    """Each distinct key, with the positions that hold it."""
    order = np.argsort(keys, kind="stable")
    ordered = keys[order]
    bounds = [0, *(np.flatnonzero(ordered[1:] != ordered[:-1]) + 1).tolist(), len(keys)]
    for low, high in zip(bounds, bounds[1:] if len(keys) else [], strict=False):
        yield int(ordered[low]), order[low:high]


def nonzero(data: Rows) -> NDArray[np.bool_]:
    """Which rows hold anything. Most that do give it away in their first word."""
    words = data.view(np.uint64)
    found: NDArray[np.bool_] = words[:, 0] != 0
    found[~found] = words[~found].any(axis=1)
    return found


def read_rows(descriptor: int, numbers: Numbers, unit: int = SECTOR) -> Rows:
    """Sectors, or other units, of a file. Those past its end are zeros."""
    data = np.zeros((len(numbers), unit), np.uint8)
    for start, rows in spans(numbers):
        os.preadv(descriptor, [data[rows].data], start * unit)
    return data


def write_all(descriptor: int, data: bytes | memoryview, offset: int) -> None:
    view = memoryview(data).cast("B")
    while view:
        written = os.pwrite(descriptor, view, offset)
        view, offset = view[written:], offset + written


def file_deltas(path: Path) -> Iterator[Delta]:
    """Everything in a sparse file that is not zero."""
    with path.open("rb") as file:
        stretches = np.array(list(_allocated(file.fileno())), np.int64).reshape(-1, 2)
        for sectors in batches(from_runs(stretches[:, 0] // SECTOR, -(-stretches[:, 1] // SECTOR))):
            data = read_rows(file.fileno(), sectors)
            used = nonzero(data)
            yield Delta(sectors[used], data[used])


def _allocated(descriptor: int) -> Iterator[tuple[int, int]]:
    end = 0
    while True:
        try:
            start = os.lseek(descriptor, end, os.SEEK_DATA)
        except OSError as error:
            if error.errno == errno.ENXIO:
                return
            raise
        yield start, (end := os.lseek(descriptor, start, os.SEEK_HOLE))
