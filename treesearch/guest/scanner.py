"""Listing and hashing a guest's files in bulk. envd does it all, so no program on the guest's disk is trusted."""

import posixpath
import stat
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Annotated, NamedTuple, TypeVar

from pydantic import BaseModel, Field

from storage.concurrency import in_thread
from treesearch.errors import Incompatible, NotFound, TooLarge
from treesearch.guest.rpc import Rpc, malformed

T = TypeVar("T")

MAX_ENTRIES = 2_000_000
_MAX_PAGES = 200

_Word = Annotated[int, Field(ge=0, lt=2**32)]


class ScannedFile(NamedTuple):
    path: bytes
    mode: _Word
    size: int
    owner: _Word
    group: _Word
    inode: int
    stamp: int | bytes | None
    """Its change time, which no program can set; for a link, its target. None if only its content tells."""

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)

    @property
    def is_file(self) -> bool:
        return stat.S_ISREG(self.mode)

    @property
    def target(self) -> bytes | None:
        return self.stamp if stat.S_ISLNK(self.mode) and isinstance(self.stamp, bytes) else None


class _ScanPage(BaseModel):
    entries: list[ScannedFile]
    pending: list[bytes]


@dataclass(frozen=True)
class GuestScanner:
    _rpc: Rpc

    async def freeze(self) -> None:
        """Stop every process but envd, so that the files hold still."""
        await self._rpc.tell("freeze")

    async def scan(self, roots: Collection[bytes], into: list[bytes] | None = None) -> dict[bytes, ScannedFile]:
        """The roots and all below them or, with `into`, only what those folders hold."""
        entries, pending = dict[bytes, ScannedFile](), list(roots)
        for _ in range(_MAX_PAGES):
            page = await self._rpc.ask_bulk(_ScanPage, "scan", paths=pending, into=into)
            await in_thread(_add, entries, page.entries, set(roots))
            if len(entries) > MAX_ENTRIES:
                break
            if not (pending := page.pending):
                return entries
        raise TooLarge(f"these paths hold more than {MAX_ENTRIES:,} files; name fewer")

    async def resolve(self, paths: list[bytes]) -> list[tuple[bytes, bool]]:
        """Where each path really leads, and whether anything is there."""
        return await self._ask_about_each(list[tuple[bytes, bool]], "resolve", paths)

    async def digests(self, paths: list[bytes]) -> list[bytes | None]:
        """A hash of each that is a regular file."""
        return await self._ask_about_each(list[bytes | None], "digest", paths)

    async def mapped_inodes(self) -> list[int]:
        """A write through a shared mapping need not move a file's change time."""
        return await self._rpc.ask_bulk(list[int], "mapped")

    async def written_folders(self) -> list[bytes] | None:
        """Where the root is an overlay on an image: the folders with anything in or below them that differs from it."""
        try:
            return await self._rpc.ask_bulk(list[bytes] | None, "written_folders")  # type: ignore[arg-type]
        except (Incompatible, NotFound):
            return None

    async def inode_runs(self) -> set[tuple[int, bytes]]:
        """The first number and the hash of each run of 16 inodes."""
        return await self._rpc.ask_bulk(set[tuple[int, bytes]], "inode_runs")

    async def inodes(self, runs: list[int]) -> set[tuple[int, int, bytes]]:
        """The number, count of names and hash of each inode in these runs that is in use."""
        return await self._rpc.ask_bulk(set[tuple[int, int, bytes]], "inodes", runs=runs)

    async def locate(self, inodes: list[int]) -> list[bytes]:
        """The paths of as many as the guest's kernel remembers."""
        return await self._rpc.ask_bulk(list[bytes], "locate", numbers=inodes)

    async def _ask_about_each(self, shape: type[list[T]], operation: str, paths: list[bytes]) -> list[T]:
        answers = await self._rpc.ask_bulk(shape, operation, paths=paths)
        if len(answers) != len(paths):
            raise malformed()
        return answers


def parents(path: bytes) -> Iterator[bytes]:
    while path != (path := posixpath.dirname(path)):
        yield path


def _add(entries: dict[bytes, ScannedFile], more: list[ScannedFile], roots: set[bytes]) -> None:
    """Each must lie in a folder that came before, so that no guest can name a path outside the roots or past a link."""
    for entry in more:
        above, slash, name = entry.path.rpartition(b"/")
        folder = entries.get(above or slash)
        inside = folder and folder.is_folder and name not in (b"", b".", b"..") and above != b"/"
        if entry.path in entries or not (inside or entry.path in roots):
            raise malformed()
        entries[entry.path] = entry
