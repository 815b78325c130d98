"""Find and read the pages that a monitor's guest has written, from outside the monitor.

Guest memory is a private mapping, so a written page is one that is no longer the file's: anonymous or swapped.
"""

import ctypes
import errno
import fcntl
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from storage import linux
from storage.sectors import from_runs
from vmm.machine import PAGE, MachineError, PageNumbers

_PAGEMAP_SCAN = 0xC0606610
_IS_FILE, _IS_PRESENT, _IS_SWAPPED = 1 << 2, 1 << 3, 1 << 4
_RUNS_PER_SCAN = 8192

_MAX_MAPPINGS = Path("/proc/sys/vm/max_map_count")

_IOV_MAX = 1024
_LONGEST_RUN = 256  # in pages; keeps a full batch under the 2 GiB that one system call moves


@dataclass(frozen=True)
class Region:
    """`size` bytes at `address` in a process, which stand for the bytes at `offset` in the image."""

    address: int
    size: int
    offset: int


def private_mappings(pid: int, file: Path | None) -> list[Region]:
    """Where a process maps `file` privately and writably. With None, its nameless anonymous memory."""
    wanted = os.fsencode(file.resolve()).replace(b"\n", rb"\012") if file else b""
    regions = []
    for line in Path(f"/proc/{pid}/maps").read_bytes().splitlines():
        span, permissions, offset, _device, _inode, *name = line.split(maxsplit=5)
        if permissions == b"rw-p" and b"".join(name).removesuffix(b" (deleted)") == wanted:
            start, end = (int(address, 16) for address in span.split(b"-"))
            regions.append(Region(start, end - start, int(offset, 16)))
    return regions


def short_of_mappings(pid: int) -> bool:
    """Whether a process has half as many as the kernel allows. Blocks."""
    return 2 * Path(f"/proc/{pid}/maps").read_bytes().count(b"\n") > int(_MAX_MAPPINGS.read_text())


class GuestMemory:
    """A guest's memory, by position in its image. Every method blocks, and raises OSError if the process has ended."""

    def __init__(self, pid: int, regions: Sequence[Region], size: int) -> None:
        self._pid = pid
        self._regions = sorted(regions, key=lambda region: region.offset)
        self._pages = size // PAGE
        self._offsets = np.array([region.offset for region in self._regions], np.int64)
        self._addresses = np.array([region.address for region in self._regions], np.int64)
        ends = [region.offset + region.size for region in self._regions]
        if [0, *ends] != [*self._offsets, size]:
            raise MachineError(f"the monitor's mappings do not add up to the guest's {size >> 20} MiB: {regions}")

    def written_pages(self) -> PageNumbers:
        with open(f"/proc/{self._pid}/pagemap", "rb", buffering=0) as pagemap:
            pages = [region.offset // PAGE + _written(pagemap.fileno(), region) for region in self._regions]
        # The pagemap of a dying process reads as empty, which would pass for "nothing changed". A read does fail.
        self.read_pages(np.zeros(1, np.int64))
        return np.concatenate(pages)

    def read_pages(self, pages: PageNumbers) -> NDArray[np.uint8]:
        contents = np.empty((len(pages), PAGE), np.uint8)
        if len(pages) == 0:
            return contents
        if pages.min() < 0 or pages.max() >= self._pages:
            raise ValueError(f"the guest has only pages 0 to {self._pages - 1}")
        offsets = pages * PAGE
        region = np.searchsorted(self._offsets, offsets, side="right") - 1
        addresses = offsets + (self._addresses - self._offsets)[region]

        begins_run = np.diff(addresses, prepend=0) != PAGE
        begins_run[::_LONGEST_RUN] = True
        rows = np.flatnonzero(begins_run)
        runs = np.column_stack([addresses[rows], np.diff(rows, append=len(pages)) * PAGE])
        for first in range(0, len(runs), _IOV_MAX):
            source = runs[first : first + _IOV_MAX]
            target = np.array([contents[rows[first] :].ctypes.data, source[:, 1].sum()], np.int64)
            vectors = target.ctypes.data, 1, source.ctypes.data, len(source)
            if linux.call("process_vm_readv", self._pid, *vectors, 0) != target[1]:
                raise OSError(errno.EFAULT, f"process_vm_readv: {os.strerror(errno.EFAULT)}")
        return contents


def _written(pagemap: int, region: Region) -> PageNumbers:
    """Counted from the start of the region."""
    try:
        runs = (np.concatenate(list(_scan(pagemap, region))) - region.address) // PAGE
    except OSError as error:
        if error.errno not in (errno.ENOTTY, errno.EINVAL):
            raise
        return _read_entries(pagemap, region)
    return from_runs(runs[:, 0], runs[:, 1])


def _scan(pagemap: int, region: Region) -> Iterator[NDArray[np.int64]]:
    """Batches of (start, end) addresses. Linux 6.7 and later skip what was never touched."""
    start, end = region.address, region.address + region.size
    while start < end:
        runs = np.empty((_RUNS_PER_SCAN, 3), np.int64)
        request = _ScanRequest(
            size=ctypes.sizeof(_ScanRequest),
            start=start,
            end=end,
            vec=runs.ctypes.data,
            vec_len=len(runs),
            category_inverted=_IS_FILE,
            category_mask=_IS_FILE,
            category_anyof_mask=_IS_PRESENT | _IS_SWAPPED,
            return_mask=_IS_PRESENT | _IS_SWAPPED,
        )
        found = fcntl.ioctl(pagemap, _PAGEMAP_SCAN, request)
        yield runs[:found, :2]
        start = int(runs[-1, 1]) if found == len(runs) else end


def _read_entries(pagemap: int, region: Region) -> PageNumbers:
    """Older kernels give eight bytes for every page, touched or not."""
    entries = np.zeros(region.size // PAGE, np.uint64)
    if os.preadv(pagemap, [entries.data], region.address // PAGE * entries.itemsize) != entries.nbytes:
        raise ProcessLookupError(errno.ESRCH, "the pagemap ended early")
    flags = entries >> 61  # present, swapped, file
    return np.flatnonzero((flags == 0b100) | (flags == 0b010))


class _ScanRequest(ctypes.Structure):
    """Linux's `struct pm_scan_arg`."""

    _fields_ = tuple(
        (name, ctypes.c_uint64)
        for name in (
            *("size", "flags", "start", "end", "walk_end", "vec", "vec_len", "max_pages"),
            *("category_inverted", "category_mask", "category_anyof_mask", "return_mask"),
        )
    )
