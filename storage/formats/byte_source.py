"""Bytes that can be read by range. overlaybd nests them: tar(ZFile(LSMT))."""

import hashlib
import os
import tarfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Protocol

from storage.errors import BadFormat

_TAR_BLOCK = 512
_AT_ONCE = 4 << 20


class ByteSource(Protocol):
    @property
    def size(self) -> int: ...

    def read(self, offset: int, length: int) -> bytes:
        """Exactly that range, or `BadFormat`."""


def require_range(source: ByteSource, offset: int, length: int) -> None:
    if offset < 0 or length < 0 or offset + length > source.size:
        raise BadFormat(f"is cut short: it has {source.size} bytes, but {length} are wanted at {offset}")


def verified(source: ByteSource, digest: str) -> Iterator[bytes]:
    """All of it, in pieces. Trust none of them until the last has come without an error."""
    hasher = hashlib.sha256()
    for at in range(0, source.size, _AT_ONCE):
        hasher.update(piece := source.read(at, min(_AT_ONCE, source.size - at)))
        yield piece
    if hasher.hexdigest() != digest:
        raise BadFormat("is damaged: its contents do not match its name")


class File:
    """Opened for each read, so that no descriptor keeps a collected layer's bytes on disk.

    If a file of another size has taken its name, such as its compressed form, a read raises `FileNotFoundError`.
    """

    def __init__(self, path: Path) -> None:
        self._path = str(path)
        with open(self._path, "rb", buffering=0) as file:
            self.size = os.fstat(file.fileno()).st_size
            self.head = b""
            """Enough to tell which wrapper it has."""
            with suppress(OSError):  # A file that cannot be read must still be counted, and deleted.
                self.head = file.read(_TAR_BLOCK)

    def read(self, offset: int, length: int) -> bytes:
        require_range(self, offset, length)
        descriptor = os.open(self._path, os.O_RDONLY)
        try:
            if os.fstat(descriptor).st_size != self.size:
                raise FileNotFoundError(f"{self._path} has been replaced")
            data = os.pread(descriptor, length, offset)
        finally:
            os.close(descriptor)
        if len(data) != length:
            raise BadFormat("is cut short")
        return data


@dataclass(frozen=True)
class Slice:
    whole: ByteSource
    start: int
    size: int

    def read(self, offset: int, length: int) -> bytes:
        require_range(self, offset, length)
        return self.whole.read(self.start + offset, length)


class InMemory:
    """A source that is read once, whole."""

    def __init__(self, source: ByteSource) -> None:
        self._source, self.size = source, source.size

    @cached_property
    def _data(self) -> bytes:
        return self._source.read(0, self.size)

    def read(self, offset: int, length: int) -> bytes:
        require_range(self, offset, length)
        return self._data[offset : offset + length]


def is_tar(head: bytes) -> bool:
    return head[257:265] == tarfile.POSIX_MAGIC


def untar(source: ByteSource) -> ByteSource:
    """The one member of overlaybd's tar wrapper, or `source` itself if it has none."""
    block = source.read(0, _TAR_BLOCK)
    if not is_tar(block):
        return source
    try:
        member = tarfile.TarInfo.frombuf(block, "utf-8", "replace")
        if member.type != tarfile.XHDTYPE:
            return Slice(source, _TAR_BLOCK, member.size)
        # Upstream's commit tool gives the length only in the PAX record.
        size = tarfile.TarInfo.frombuf(source.read(2 * _TAR_BLOCK, _TAR_BLOCK), "utf-8", "replace").size
        for record in source.read(_TAR_BLOCK, min(member.size, _TAR_BLOCK)).splitlines():
            key, _, value = record.partition(b" ")[2].partition(b"=")
            if key == b"size":
                size = int(value)
    except (tarfile.TarError, ValueError) as error:
        raise BadFormat(f"has a damaged tar header ({error})") from error
    return Slice(source, 3 * _TAR_BLOCK, size)
