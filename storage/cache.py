"""Local copies of what a `BlobSource` has. The only copy of a blob is never here, so any file may go at any time.

The worker and the disk server both add to it. They share its totals through one locked file.
"""

import fcntl
import os
import shutil
import struct
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import astuple, dataclass
from pathlib import Path

import numpy as np

from storage.formats.byte_source import ByteSource, File, require_range
from storage.sectors import spans
from storage.space import on_disk
from storage.stalls import fetching

_PIECE = 256 << 10
_EVICT_DOWN_TO = 0.9
_TOTALS = struct.Struct("<qq")


@dataclass
class Totals:
    used: int
    """Never less than the truth: what was deleted is noticed at the next eviction."""
    fetched: int


class BlobCache:
    """`DIGEST` is a whole blob, and the folder `DIGEST.pieces` has ranges of one. A file's time is its last use."""

    def __init__(self, root: Path, limit: int | None) -> None:
        self.limit = limit
        self._folder, self._staging, self._totals = root / "cache", root / "staging", root / "cache-totals"

    def reset(self) -> None:
        """Count afresh, and meet a limit that may have been lowered."""
        self._folder.mkdir(exist_ok=True)
        with self.totals() as totals:
            totals.used, totals.fetched = self._evict(self.limit), 0

    def whole(self, digest: str) -> Path:
        return self._folder / digest

    def pieces(self, digest: str) -> Path:
        return self._folder / f"{digest}.pieces"

    def digests(self) -> set[str]:
        return {name.partition(".")[0] for name in os.listdir(self._folder)}

    def adopt(self, file: Path, target: Path) -> None:
        with self.totals() as totals:
            size = on_disk(file.stat().st_size)
            target.parent.mkdir(exist_ok=True)
            file.rename(target)
            totals.used += size
            if self.limit and totals.used > self.limit:
                totals.used = self._evict(self.limit)

    def swap(self, file: Path, target: Path) -> None:
        """Let a smaller file replace one, unless that has been evicted."""
        with self.totals() as totals, suppress(FileNotFoundError):
            saved = on_disk(target.stat().st_size) - on_disk(file.stat().st_size)
            file.rename(target)
            totals.used -= saved

    def shrink(self, by: int) -> None:
        with self.totals() as totals:
            if totals.used and by > 0:
                totals.used = self._evict(max(1, totals.used - by))

    def add(self, target: Path, parts: Iterable[bytes]) -> None:
        """Not synced: a file that a power cut spoils fails its checksums, and is fetched again."""
        with staged_in(self._staging) as staged:
            with staged.open("wb") as file:
                file.writelines(parts)
            self.adopt(staged, target)

    def drop(self, digest: str) -> None:
        self.whole(digest).unlink(missing_ok=True)
        shutil.rmtree(self.pieces(digest), ignore_errors=True)

    def usage(self) -> int:
        return sum(size for _, size, _ in self._files())

    @contextmanager
    def totals(self) -> Iterator[Totals]:
        with open(os.open(self._totals, os.O_RDWR | os.O_CREAT, 0o600), "r+b", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield (totals := Totals(*_TOTALS.unpack(file.read().ljust(_TOTALS.size, b"\0"))))
            with suppress(OSError):  # On a full disk the server must still start, and prune.
                os.pwrite(file.fileno(), _TOTALS.pack(*astuple(totals)), 0)

    def _files(self) -> Iterator[tuple[int, int, Path]]:
        for folder, _, names in os.walk(self._folder):
            for name in names:
                with suppress(FileNotFoundError):
                    found = (path := Path(folder, name)).stat()
                    yield found.st_mtime_ns, on_disk(found.st_size), path

    def _evict(self, limit: int | None) -> int:
        files = sorted(self._files())
        used = sum(size for _, size, _ in files)
        for _, size, path in files:
            if not limit or used <= limit * _EVICT_DOWN_TO:
                break
            path.unlink(missing_ok=True)
            used -= size
            if path.parent != self._folder:
                with suppress(OSError):
                    path.parent.rmdir()
        return used


class CachedFile(File):
    def read(self, offset: int, length: int) -> bytes:
        with suppress(PermissionError):  # It may be a hard link to another user's file.
            os.utime(self._path)
        return super().read(offset, length)


class MeteredSource:
    """A remote source, whose traffic goes into the totals."""

    def __init__(self, cache: BlobCache, source: ByteSource) -> None:
        self._cache, self._source, self.size = cache, source, source.size

    def read(self, offset: int, length: int) -> bytes:
        with fetching():
            data = self._source.read(offset, length)
        with self._cache.totals() as totals:
            totals.fetched += len(data)
        return data


class CachedRanges:
    """A remote source, read in aligned pieces that are kept. Missing neighbours come in one request."""

    def __init__(self, cache: BlobCache, digest: str, content: str, source: ByteSource) -> None:
        self._cache, self._source, self.size = cache, source, source.size
        self._stem = f"{cache.pieces(digest)}/{content[:16]}-{source.size}"

    def read(self, offset: int, length: int) -> bytes:
        require_range(self, offset, length)
        found = {number: self._kept(number) for number in range(offset // _PIECE, -(-(offset + length) // _PIECE))}
        for first, run in spans(np.array([number for number, piece in found.items() if not piece], np.int64)):
            start = first * _PIECE
            data = self._source.read(start, min((run.stop - run.start) * _PIECE, self.size - start))
            for number, at in enumerate(range(0, len(data), _PIECE), first):
                found[number] = data[at : at + _PIECE]
                with suppress(OSError):  # A full disk is no reason to withhold what has arrived.
                    self._cache.add(Path(f"{self._stem}.{number}"), [found[number]])
        return b"".join(found.values())[offset % _PIECE : offset % _PIECE + length]

    def _kept(self, number: int) -> bytes:
        with suppress(FileNotFoundError):
            file = CachedFile(Path(f"{self._stem}.{number}"))
            if file.size == min(_PIECE, self.size - number * _PIECE):
                return file.read(0, file.size)
        return b""


@contextmanager
def staged_in(folder: Path) -> Iterator[Path]:
    """A new name to write a file under. Unless the block has moved the file away, it is removed."""
    staged = folder / uuid.uuid4().hex
    try:
        yield staged
    finally:
        staged.unlink(missing_ok=True)
