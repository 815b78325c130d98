"""One guest's disk: a volume, under a sparse file that takes the writes."""

import errno
import threading
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from storage.errors import StorageError
from storage.maps import Volume
from storage.sectors import SECTOR, Numbers, Rows, read_rows, write_all
from storage.space import is_disk_full
from storage.stalls import GRACE, Stalls
from storage.volumes import Volumes, punch

_SLOWEST = 4 << 20
"""Bytes a second. A guest chooses the size of its requests, and a large one must not pass for a stall."""
_ZONE = 2048
"""Sectors per array of written flags, so that their cost follows the writes and not the disk's size."""
_WINDOW = 256
"""Sectors. A read of any size walks the map and checks whole chunks, so a smaller one goes on to a multiple of this."""
_KEPT = 4
"""Enough for a few files that are read by turns, and under 1 MiB in all."""
_NOTED_READS, _NOTED_SECTORS = 16384, 1 << 19
"""A capture reads the latest of them again, up to 256 MiB, to find their copies in the guest's memory."""
_MAX_BACKLOG = 256 << 20
"""The Worker stops a guest long before this."""


class Overlay:
    def __init__(self, volumes: Volumes, size: int, upper: Path) -> None:
        self.size = size
        self.fault: Exception | None = None
        """Why the guest was given an I/O error. From then on its state is not to be trusted."""
        self.stalls = Stalls()
        self._volumes, self._base = volumes, ReadAhead(volumes, Volume(size))
        self._upper = upper.open("w+b", buffering=0)
        self._written: dict[int, np.ndarray] = defaultdict(lambda: np.zeros(_ZONE, bool))
        self._backlog: deque[tuple[int, bytes]] = deque()
        """Writes that the host's disk had no room for. Had they waited, the guest could not have been paused."""
        self.backlog_bytes = 0
        self._reads: deque[tuple[int, int]] = deque(maxlen=_NOTED_READS)
        self._lock = threading.Lock()

    def attach(self, volume: Volume) -> None:
        """Show `volume`, with nothing written."""
        with self._lock:
            self._base = ReadAhead(self._volumes, volume)
            self._reads.clear()
            if self._written:
                self._written.clear()
                self._backlog.clear()
                self.backlog_bytes = 0
                self._upper.truncate(0)

    def written(self) -> Numbers:
        with self._lock:
            if self.fault:
                raise self.fault
            self._flush()
            zones = [np.flatnonzero(flags) + zone * _ZONE for zone, flags in sorted(self._written.items())]
        return np.concatenate([np.zeros(0, np.int64), *zones])

    def take_reads(self) -> Numbers:
        """The starts and the ends, in sectors, of the latest reads since `attach` or the last call."""
        reads, self._reads = list(self._reads), deque(maxlen=_NOTED_READS)
        inside = [(at, at + length) for at, length in reversed(reads) if 0 <= at < at + length <= self.size]
        ranges = np.array(inside, np.int64).reshape(-1, 2).T // SECTOR
        return ranges[:, np.cumsum(ranges[1] - ranges[0]) <= _NOTED_SECTORS]

    def read(self, offset: int, length: int, speculative: bool = False) -> bytes:
        """The guest does not see a `speculative` read fail, so that is no fault."""
        self._reads.append((offset, length))
        with self._lock:  # Most small reads end here. They cannot fail or stall, and watching for that costs the most.
            if (kept := self._base.kept(offset, length)) and not (self._written and self._is_written(offset, length)):
                return kept
        with self._serving(offset, length, speculative) as (start, end):
            return self._sectors(start, end)[offset % SECTOR :][:length]

    def write(self, offset: int, data: bytes) -> None:
        with self._serving(offset, len(data)) as (start, end):
            if offset % SECTOR or len(data) % SECTOR:  # FUSE cuts a long write wherever the writer's pages end.
                around, at = self._sectors(start, end), offset % SECTOR
                data = around[:at] + data + around[at + len(data) :]
            self._backlog.append((start, data))
            self.backlog_bytes += len(data)
            for zone, part in _zones(start, end):
                self._written[zone][part] = True
            try:
                self._flush()
            except OSError as error:
                if not is_disk_full(error) or self.backlog_bytes > _MAX_BACKLOG:
                    self.backlog_bytes -= len(self._backlog.pop()[1])
                    raise

    def _is_written(self, offset: int, length: int) -> bool:
        """Whether any of it is."""
        zones = _zones(offset // SECTOR, -(-(offset + length) // SECTOR))
        return any(zone in self._written and self._written[zone][part].any() for zone, part in zones)

    def _flush(self) -> None:
        while self._backlog:
            start, data = self._backlog[0]
            if data == bytes(len(data)):  # Zeros take no room in a layer, so they take none here.
                punch(self._upper.fileno(), start * SECTOR, len(data))
            else:
                write_all(self._upper.fileno(), data, start * SECTOR)
            self.backlog_bytes -= len(self._backlog.popleft()[1])

    def _sectors(self, start: int, end: int) -> bytes:
        with self.stalls.counting_fetches():
            data = self._base.read(start, end)
        for zone, part in _zones(start, end):
            if zone in self._written:
                sectors = np.flatnonzero(self._written[zone][part]) + zone * _ZONE + part.start
                data[sectors - start] = read_rows(self._upper.fileno(), sectors)
        for first, held in self._backlog:
            if (low := max(first, start)) < (high := min(first + len(held) // SECTOR, end)):
                rows = np.frombuffer(held, np.uint8).reshape(-1, SECTOR)
                data[low - start : high - start] = rows[low - first : high - first]
        return data.tobytes()

    def close(self) -> None:
        with self._lock:
            self._base = ReadAhead(self._volumes, Volume(self.size))
            self._upper.close()

    @contextmanager
    def _serving(self, offset: int, length: int, speculative: bool = False) -> Iterator[tuple[int, int]]:
        """Raises only `OSError`, for the guest to see."""
        with self._lock, self.stalls.during(GRACE + length / _SLOWEST):
            if not 0 <= offset < offset + length <= self.size or self._upper.closed:
                raise OSError(errno.EINVAL, "outside the disk")
            try:
                yield offset // SECTOR, -(-(offset + length) // SECTOR)
            except (StorageError, OSError) as error:
                if not speculative:
                    self.fault = self.fault or error
                raise OSError(errno.EIO, str(error)) from error


def _zones(start: int, end: int) -> Iterator[tuple[int, slice]]:
    for zone in range(start // _ZONE, -(-end // _ZONE)):
        yield zone, slice(max(start - zone * _ZONE, 0), min(end - zone * _ZONE, _ZONE))


class ReadAhead:
    """Makes small reads of a volume cheap. Firecracker's are often 4 KiB, however much its guest wants.

    It keeps only bytes that have passed their checks. For one thread at a time.
    """

    def __init__(self, volumes: Volumes, volume: Volume) -> None:
        self._volumes, self._volume = volumes, volume
        self._recent: deque[tuple[int, bytes]] = deque(maxlen=_KEPT)

    def kept(self, offset: int, length: int) -> bytes | None:
        """Those bytes, if an earlier read has brought them all."""
        for first, data in self._recent:
            if 0 <= (at := offset - first) < at + length <= len(data):
                return data[at : at + length]
        return None

    def read(self, start: int, end: int) -> Rows:
        """The sectors from `start` up to `end`, for the caller to keep or change."""
        if kept := self.kept(start * SECTOR, (end - start) * SECTOR):
            return np.frombuffer(kept, np.uint8).reshape(-1, SECTOR).copy()
        ahead = min(-end % _WINDOW, self._volume.size // SECTOR - end)
        if ahead > 0 and end - start < _WINDOW:
            with suppress(StorageError):  # The trouble may lie in what nobody asked for.
                rows = self._volumes.read(self._volume, start, end, ahead)
                self._recent.appendleft((start * SECTOR, rows.tobytes()))
                return rows[: end - start]
        return self._volumes.read(self._volume, start, end)
