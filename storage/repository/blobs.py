"""Blobs in a repository, each a ZFile.

A repacked layer lacks the sectors that only pruned nodes used. It goes under `parts/`, and never under the whole's key.
"""

import tempfile
from dataclasses import dataclass
from pathlib import Path

from storage.errors import BadFormat
from storage.formats import zfile
from storage.formats.byte_source import require_range
from storage.remote.sources import Replica
from storage.repository.contract import ObjectInfo, Repository

_ZSTD_UP_TO = 2 << 20


@dataclass(frozen=True)
class _Object:
    repository: Repository
    key: str
    size: int

    def read(self, offset: int, length: int) -> bytes:
        require_range(self, offset, length)
        data = self.repository.read(self.key, offset, length)
        if len(data) != length:
            raise BadFormat("is cut short in the repository")
        return data


@dataclass(frozen=True)
class RepositoryBlobs:
    """The repository as a `BlobSource`, and the way into it."""

    repository: Repository

    def replicas(self, digest: str) -> list[Replica]:
        whole = self.repository.stat(_key(digest, digest))
        return [
            Replica(entry.key.rpartition("/")[2], _Object(self.repository, entry.key, entry.size), wrapped=True)
            for entry in ([whole] if whole else self.repository.entries(f"parts/{digest}"))
        ]

    def put(self, digest: str, replica: Replica, scratch: Path) -> int:
        """Returns the bytes sent. A copy that does not match its hash is not."""
        # A step may be waiting, unless the blob has had time to be compressed. LZ4 takes half as long as zstd.
        is_urgent = not replica.wrapped and replica.stored.size > _ZSTD_UP_TO
        with tempfile.TemporaryFile(dir=scratch) as file:
            size = zfile.write(file, replica.verified(), zstd_level=None if is_urgent else 1)
            file.seek(0)
            self.repository.put(_key(digest, replica.content), file)
        return size

    def stored(self) -> list[tuple[str, ObjectInfo]]:
        """Every object, with the digest that it answers for."""
        entries = self.repository.entries("blobs") + self.repository.entries("parts")
        return [(entry.key.split("/")[1], entry) for entry in entries]


def _key(digest: str, content: str) -> str:
    return f"blobs/{digest}" if content == digest else f"parts/{digest}/{content}"
