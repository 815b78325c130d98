"""Finding the files in which two guests differ. Only envd is asked, never a program on their disks."""

import asyncio
import posixpath
import stat
from collections.abc import AsyncIterator, Callable, Collection, Iterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple, TypeVar

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from treesearch.errors import GuestDied, TooLarge
from treesearch.service.context import Context, Guest
from vmm.tasks import finish, in_thread

T = TypeVar("T")

MAX_ENTRIES = 2_000_000
_MAX_PAGES = 200
_DEADLINE = 600
_HASHED_AT_ONCE = 500

_Word = Annotated[int, Field(ge=0, lt=2**32)]


class Entry(NamedTuple):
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
    entries: list[Entry]
    pending: list[bytes]
    mapped: list[int]


_PAGE = TypeAdapter(_Page)
_RESOLVED = TypeAdapter(list[tuple[bytes, bool]])
_DIGESTS = TypeAdapter(list[bytes | None])


@dataclass
class Comparison:
    old: dict[bytes, Entry]
    new: dict[bytes, Entry]
    differing: list[bytes]
    """In order, so a folder comes before what it holds."""


@asynccontextmanager
async def frozen_fork(context: Context, node: str, beside: Guest | None = None) -> AsyncIterator[Guest]:
    """A fork to read files from. One `beside` another shares its seat, or pairs could wait on each other for ever."""
    with context.using(node) as manifest:
        guest = Guest(context.worker, await context.worker.open(manifest, beside=beside.vm if beside else None))
        try:
            await guest.call("freeze")
            yield guest
        finally:
            await finish(context.worker.close(guest.vm))


async def resolve(guest: Guest, paths: list[bytes]) -> list[tuple[bytes, bool]]:
    """Where each path really leads, and whether anything is there."""
    return await _ask_about_each(guest, "resolve", paths, _RESOLVED)


async def compare(
    old_guest: Guest,
    new_guest: Guest,
    roots: Collection[bytes],
    related: bool = True,
    wanted: Callable[[bytes], bool] = lambda path: True,
) -> Comparison:
    """Between guests that are `related` by one boot, a file with the same inode and change time is the same."""
    tops = {root for root in roots if not any(folder in roots for folder in parents(root))}
    (old, old_mapped), (new, new_mapped) = await asyncio.gather(_scan(old_guest, tops), _scan(new_guest, tops))
    mapped, differing, doubtful = old_mapped | new_mapped, list[bytes](), list[bytes]()

    def sort_out() -> None:
        for path in old.keys() | new.keys():
            before, after = old.get(path), new.get(path)
            if (related and after and before == after and after.inode not in mapped) or not wanted(path):
                continue
            if not before or not after or _outline(before) != _outline(after):
                differing.append(path)
            elif after.is_file:
                doubtful.append(path)

    await in_thread(sort_out)
    for at in range(0, len(doubtful), _HASHED_AT_ONCE):
        paths = doubtful[at : at + _HASHED_AT_ONCE]
        digests = await asyncio.gather(*(_ask_about_each(g, "digest", paths, _DIGESTS) for g in (old_guest, new_guest)))
        differing += [path for path, before, after in zip(paths, *digests, strict=True) if before != after]
    return Comparison(old, new, sorted(differing))


def parents(path: bytes) -> Iterator[bytes]:
    while path != (path := posixpath.dirname(path)):
        yield path


def _outline(entry: Entry) -> tuple[object, ...]:
    return entry.mode, entry.owner, entry.group, entry.size if entry.is_file else entry.target


async def _scan(guest: Guest, roots: set[bytes]) -> tuple[dict[bytes, Entry], set[int]]:
    entries, pending = dict[bytes, Entry](), list(roots)
    for _ in range(_MAX_PAGES):
        page = await in_thread(_checked, _PAGE, await guest.call("scan", _DEADLINE, paths=pending))
        await in_thread(_add, entries, page.entries, roots)
        if len(entries) > MAX_ENTRIES:
            break
        if not (pending := page.pending):
            return entries, set(page.mapped)
    raise TooLarge(f"these paths hold more than {MAX_ENTRIES:,} files; name fewer")


def _add(entries: dict[bytes, Entry], more: list[Entry], roots: set[bytes]) -> None:
    """Each must lie in a folder that came before, so that no guest can name a path outside the roots or past a link."""
    for entry in more:
        above, slash, name = entry.path.rpartition(b"/")
        folder = entries.get(above or slash)
        inside = folder and folder.is_folder and name not in (b"", b".", b"..") and above != b"/"
        if entry.path in entries or not (inside or entry.path in roots):
            raise GuestDied("envd's reply is malformed")
        entries[entry.path] = entry


async def _ask_about_each(guest: Guest, operation: str, paths: list[bytes], shape: TypeAdapter[list[T]]) -> list[T]:
    answers = _checked(shape, await guest.call(operation, _DEADLINE, paths=paths))
    if len(answers) != len(paths):
        raise GuestDied("envd's reply is malformed")
    return answers


def _checked(shape: TypeAdapter[T], reply: Any) -> T:
    try:
        return shape.validate_python(reply)
    except ValidationError as error:
        raise GuestDied("envd's reply is malformed") from error
