"""What treesearch needs of a place that keeps objects."""

from collections.abc import Iterable
from typing import BinaryIO, NamedTuple, Protocol


class ObjectInfo(NamedTuple):
    key: str
    size: int
    modified: float
    """By the repository's clock. Compare it only with another of its kind."""


class Repository(Protocol):
    """Every call blocks, may come from any thread, and raises `Unavailable` if the other end fails.

    A write is durable and visible to all once it returns, and is never seen in part. An instance can be pickled.
    """

    def __hash__(self) -> int: ...

    def put(self, key: str, content: BinaryIO) -> None:
        """Store a file, which stands at its start, over whatever had that key."""

    def create(self, key: str, content: bytes) -> bool:
        """Store it only if the key is free, and say whether it was. Of any who race, one wins.

        Some stores cannot do this, and raise `Unconditional` or silently overwrite. `GuardedRepository` detects them.
        """

    def read(self, key: str, offset: int = 0, length: int | None = None) -> bytes:
        """A range, cut short where the object ends. Raises `FileNotFoundError` if there is no such object."""

    def stat(self, key: str) -> ObjectInfo | None: ...

    def entries(self, folder: str) -> list[ObjectInfo]:
        """Everything under `folder/`, at any depth, in order of key."""

    def delete(self, keys: Iterable[str]) -> None:
        """Those that are gone already are no error."""
