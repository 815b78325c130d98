"""What a stopped guest's memory has changed since its last snapshot."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from storage.sectors import SECTOR, Delta, Rows, batches, read_rows
from vmm.machine import PAGE, Machine, PageNumbers

_PER_PAGE = PAGE // SECTOR
# In pages. Fresh memory costs more than the copying does, so these are small enough for the allocator to reuse.
_PIECE, _LAYER = 256, 4096


@dataclass(frozen=True)
class PrivatePages:
    """The pages in which a guest may differ from its image, as of a capture."""

    numbers: PageNumbers = field(default_factory=lambda: np.zeros(0, np.int64))
    copy: Rows | None = field(default_factory=lambda: np.zeros((0, PAGE), np.uint8))
    """Their contents, without which there can be no further capture."""

    def successor(self, machine: Machine, largest_copy: float) -> "PrivatePages":
        """Its copy is filled by `read`."""
        written = machine.written_pages()
        # A page that a balloon took is no longer private, but the last node still differs from the image there.
        numbers = np.sort(np.concatenate((self.numbers, written[~self._holds(written)])))
        copied = len(numbers) * PAGE <= largest_copy
        return PrivatePages(numbers, np.empty((len(numbers), PAGE), np.uint8) if copied else None)

    def read(self, machine: Machine, earlier: "PrivatePages", image: int) -> Iterator[Delta]:
        """The sectors that differ from `earlier` or, in pages that it lacks, from the image."""
        done = 0
        for layer in batches(self.numbers, _LAYER):
            sectors, data, filled = [], np.empty((len(layer) * _PER_PAGE, SECTOR), np.uint8), 0
            for pages in batches(layer, _PIECE):
                now, before = machine.read_pages(pages), earlier._over_image(pages, image)
                if self.copy is not None:
                    self.copy[done : (done := done + len(pages))] = now
                unequal = now.view(np.uint64) != before.view(np.uint64)
                rows = np.flatnonzero(unequal.reshape(len(pages) * _PER_PAGE, -1).any(axis=1))
                sectors.append(pages[rows // _PER_PAGE] * _PER_PAGE + rows % _PER_PAGE)
                now.reshape(-1, SECTOR).take(rows, 0, data[filled : (filled := filled + len(rows))], "clip")
            yield Delta(np.concatenate(sectors), data[:filled])

    def _holds(self, pages: PageNumbers) -> np.ndarray:
        return np.searchsorted(self.numbers, pages, "right") > np.searchsorted(self.numbers, pages)

    def _over_image(self, numbers: PageNumbers, image: int) -> Rows:
        assert self.copy is not None, "the guest's last capture was to be its last"
        known = self._holds(numbers)
        if not known.any():
            return read_rows(image, numbers, PAGE)
        pages: Rows = self.copy[np.searchsorted(self.numbers, numbers).clip(max=len(self.numbers) - 1)]
        pages[~known] = read_rows(image, numbers[~known], PAGE)
        return pages
