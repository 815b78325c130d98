"""What a stopped guest's memory has changed since the node that it stands on."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from storage.sectors import BATCH, SECTOR, Delta, Rows, read_rows
from vmm.machine import PAGE, Machine, PageNumbers

_PER_PAGE = PAGE // SECTOR


@dataclass(frozen=True)
class PrivatePages:
    """A copy of the pages in which a guest may differ from its image, taken at a capture."""

    numbers: PageNumbers = field(default_factory=lambda: np.zeros(0, np.int64))
    contents: Rows = field(default_factory=lambda: np.zeros((0, PAGE), np.uint8))

    def refreshed(self, machine: Machine) -> "PrivatePages":
        # A page that a balloon took is no longer private, but the last node still differs from the image there.
        numbers = np.union1d(self.numbers, machine.written_pages())
        return PrivatePages(numbers, machine.read_pages(numbers))

    def changes(self, earlier: "PrivatePages", image: int) -> Iterator[Delta]:
        """The sectors that differ from `earlier` or, in pages that it lacks, from the image."""
        for at in range(0, len(self.numbers), BATCH // _PER_PAGE):
            batch = slice(at, at + BATCH // _PER_PAGE)
            numbers, now = self.numbers[batch], self.contents[batch].reshape(-1, SECTOR)
            before = earlier._over_image(numbers, image).reshape(-1, SECTOR)
            differs = (now.view(np.uint64) != before.view(np.uint64)).any(axis=1)
            sectors = (numbers[:, None] * _PER_PAGE + np.arange(_PER_PAGE)).reshape(-1)
            yield Delta(sectors, now) if differs.all() else Delta(sectors[differs], now[differs])

    def _over_image(self, numbers: PageNumbers, image: int) -> Rows:
        known = np.isin(numbers, self.numbers, assume_unique=True)
        if not known.any():
            return read_rows(image, numbers, PAGE)
        pages: Rows = self.contents[np.searchsorted(self.numbers, numbers).clip(max=len(self.numbers) - 1)]
        pages[~known] = read_rows(image, numbers[~known], PAGE)
        return pages
