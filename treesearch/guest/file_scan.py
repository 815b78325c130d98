"""What envd says of a guest's files, checked. No program on the guest's disk is asked."""

import posixpath
import stat
from collections.abc import AsyncIterator, Collection, Iterator
from contextlib import asynccontextmanager
from typing import Annotated, Any, NamedTuple, TypeVar

from pydantic import BaseModel, Field

from storage.concurrency import in_thread
from treesearch.context import Context, Guest
from treesearch.errors import TooLarge
from treesearch.guest.replies import checked, malformed

T = TypeVar("T")

MAX_ENTRIES = 2_000_000
_MAX_PAGES = 200
_DEADLINE = 600

_Word = Annotated[int, Field(ge=0, lt=2**32)]


class ScannedFile(NamedTuple):
    path: bytes
    mode: _Word
    size: int
    owner: _Word
    group: _Word
    inode: int
    stamp: int | bytes
    """Its change time, which no program can set; for a link, its target."""

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)

    @property
    def is_file(self) -> bool:
        return stat.S_ISREG(self.mode)

    @property
    def target(self) -> bytes | None:
        return self.stamp if stat.S_ISLNK(self.mode) and isinstance(self.stamp, bytes) else None


class _Page(BaseModel):
    entries: list[ScannedFile]
    pending: list[bytes]


@asynccontextmanager
async def frozen_fork(
    context: Context, node: str, beside: Guest | None = None, template: bool = False
) -> AsyncIterator[Guest]:
    """A fork to read files from."""
    async with context.fork(node, template, beside, offline=True) as guest:
        await guest.call("freeze")
        yield guest


async def resolve(guest: Guest, paths: list[bytes]) -> list[tuple[bytes, bool]]:
    """Where each path really leads, and whether anything is there."""
    return await ask_about_each(guest, "resolve", paths, list[tuple[bytes, bool]])


def parents(path: bytes) -> Iterator[bytes]:
    while path != (path := posixpath.dirname(path)):
        yield path


async def scan(guest: Guest, roots: Collection[bytes], into: list[bytes] | None = None) -> dict[bytes, ScannedFile]:
    """The roots and all below them or, with `into`, only what those folders hold."""
    entries, pending = dict[bytes, ScannedFile](), list(roots)
    for _ in range(_MAX_PAGES):
        page = await ask(guest, "scan", _Page, paths=pending, into=into)
        await in_thread(_add, entries, page.entries, set(roots))
        if len(entries) > MAX_ENTRIES:
            break
        if not (pending := page.pending):
            return entries
    raise TooLarge(f"these paths hold more than {MAX_ENTRIES:,} files; name fewer")


def _add(entries: dict[bytes, ScannedFile], more: list[ScannedFile], roots: set[bytes]) -> None:
    """Each must lie in a folder that came before, so that no guest can name a path outside the roots or past a link."""
    for entry in more:
        above, slash, name = entry.path.rpartition(b"/")
        folder = entries.get(above or slash)
        inside = folder and folder.is_folder and name not in (b"", b".", b"..") and above != b"/"
        if entry.path in entries or not (inside or entry.path in roots):
            raise malformed()
        entries[entry.path] = entry


async def ask(guest: Guest, operation: str, shape: type[T], **arguments: Any) -> T:
    return await in_thread(checked, shape, await guest.call(operation, _DEADLINE, **arguments))


async def ask_about_each(guest: Guest, operation: str, paths: list[bytes], shape: type[list[T]]) -> list[T]:
    answers = await ask(guest, operation, shape, paths=paths)
    if len(answers) != len(paths):
        raise malformed()
    return answers
