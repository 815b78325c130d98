"""Makes small reads of a volume cheap. Firecracker's are often 4 KiB, however much its guest wants."""

from collections import deque
from contextlib import suppress

from storage.errors import StorageError
from storage.maps import Volume
from storage.sectors import SECTOR, Rows
from storage.volumes import Volumes

_WINDOW = 256
"""Sectors. A read of any size walks the map and checks whole chunks, so a smaller one goes on to a multiple of this."""
_KEPT = 4
"""Enough for a few files that are read by turns, and under 1 MiB in all."""


class ReadAhead:
    """Keeps only bytes that have passed their checks. For one thread at a time."""

    def __init__(self, volumes: Volumes, volume: Volume) -> None:
        self._volumes, self._volume = volumes, volume
        self._recent: deque[tuple[int, Rows]] = deque(maxlen=_KEPT)

    def read(self, start: int, end: int) -> Rows:
        """The sectors from `start` up to `end`, for the caller to keep or change."""
        for first, rows in self._recent:
            if first <= start and end <= first + len(rows):
                return rows[start - first : end - first].copy()
        ahead = min(-end % _WINDOW, self._volume.size // SECTOR - end)
        if ahead > 0 and end - start < _WINDOW:
            with suppress(StorageError):  # The trouble may lie in what nobody asked for.
                rows = self._volumes.read(self._volume, start, end, ahead)
                self._recent.appendleft((start, rows))
                return rows[: end - start].copy()
        return self._volumes.read(self._volume, start, end)
