"""Lists that may be too large to hold."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Generic, TypeVar

from storage.concurrency import paced
from treesearch.errors import NotFound

T = TypeVar("T")


@dataclass(frozen=True)
class Listing(Generic[T]):
    """Each record is read as it is drawn, and left out if it is gone by then. So one may await between two."""

    get: Callable[[str], T]
    ids: list[str]

    def __len__(self) -> int:
        return len(self.ids)

    def __iter__(self) -> Iterator[T]:
        return (record for _, record in self._found())

    def only(self, ids: list[str]) -> "Listing[T]":
        return Listing(self.get, ids)

    async def where(self, wanted: Callable[[T], bool]) -> "Listing[T]":
        return self.only([id async for id, record in paced(self._found()) if wanted(record)])

    def _found(self) -> Iterator[tuple[str, T]]:
        for id in self.ids:
            with suppress(NotFound):
                yield id, self.get(id)
