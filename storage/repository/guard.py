"""Keeping writes away from a repository that cannot refuse to overwrite.

Two servers that append one entry to a tree's log must not both succeed, or one's work is lost without a word.
"""

import io
import threading
import uuid
from collections.abc import Iterable
from contextlib import suppress
from typing import BinaryIO

from storage.errors import Unavailable, Unconditional
from storage.repository.contract import ObjectInfo, Repository
from storage.repository.folder import STAGING


class GuardedRepository:
    """A `Repository` that probes another before the first write. It belongs to one process."""

    def __init__(self, repository: Repository, single_writer: bool) -> None:
        self._repository, self._single_writer = repository, single_writer
        self._lock = threading.Lock()
        self._conditional: bool | None = None

    def __str__(self) -> str:
        return str(self._repository)

    @property
    def is_read_only(self) -> bool:
        """As far as is known without asking."""
        return self._conditional is False and not self._single_writer

    def require_writes(self) -> None:
        """Raises `Unconditional` if nothing may be written. A probe that gets no answer is made again next time."""
        with self._lock:
            if self._conditional is None:
                self._conditional = _probe(self._repository)
        if self.is_read_only:
            raise Unconditional(
                f"the repository {self} lacks conditional writes (If-None-Match in S3, hard links in a folder), so two "
                "servers could overwrite each other's trees. It is read, but nothing is written to it. Use a store "
                "that has them or, if no other server writes to this one, set TREESEARCH_REPOSITORY_SINGLE_WRITER=true"
            )

    def put(self, key: str, content: BinaryIO) -> None:
        self.require_writes()
        self._repository.put(key, content)

    def create(self, key: str, content: bytes) -> bool:
        self.require_writes()
        if self._conditional:
            return self._repository.create(key, content)
        if free := not self.stat(key):  # Enough for a retry of our own, and for servers that take turns.
            self.put(key, io.BytesIO(content))
        return free

    def delete(self, keys: Iterable[str]) -> None:
        self.require_writes()
        self._repository.delete(keys)

    def read(self, key: str, offset: int = 0, length: int | None = None) -> bytes:
        return self._repository.read(key, offset, length)

    def stat(self, key: str) -> ObjectInfo | None:
        return self._repository.stat(key)

    def entries(self, folder: str) -> list[ObjectInfo]:
        return self._repository.entries(folder)


def _probe(repository: Repository) -> bool:
    key = f"{STAGING}/probe-{uuid.uuid4().hex}"  # Collection removes whatever a crash leaves there.
    try:
        repository.create(key, b"first")  # It may say False, if its reply was lost and it was sent again.
    except Unconditional:
        return False
    try:
        return not repository.create(key, b"second") and repository.read(key) == b"first"
    except FileNotFoundError:
        raise Unavailable(f"{repository} does not show what was just written to it") from None
    finally:
        with suppress(Unavailable):
            repository.delete([key])
