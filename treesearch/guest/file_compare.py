"""Finding the files in which two guests differ."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass
from typing import TypeVar

from storage.concurrency import in_thread
from treesearch.errors import Forbidden, InvalidRequest, NotFound
from treesearch.guest.client import GuestClient
from treesearch.guest.scanner import GuestScanner, ScannedFile, parents

T = TypeVar("T")
_Pair = tuple[GuestScanner, GuestScanner]

_HASHED_AT_ONCE = 500
_MAX_RUNS = 4000
"""With more runs of inodes changed than this, a walk is no slower."""
_MAX_PATH_BYTES = 4 << 20


@dataclass
class Comparison:
    old: dict[bytes, ScannedFile]
    new: dict[bytes, ScannedFile]
    differing: list[bytes]
    """In order, so a folder comes before what it holds."""


async def compare(
    old_guest: GuestClient,
    new_guest: GuestClient,
    roots: Collection[bytes],
    related: bool = True,
    wanted: Callable[[bytes], bool] = lambda path: True,
) -> Comparison:
    """Between guests that are `related` by one boot, a file with the same inode and change time is the same."""
    tops = {root for root in roots if not any(folder in roots for folder in parents(root))}
    guests, differing, doubtful = (old_guest.scanner, new_guest.scanner), list[bytes](), list[bytes]()
    mapped = {inode for inodes in await _both(guests, GuestScanner.mapped_inodes) for inode in inodes}
    scans = await _scan_written(guests, tops) if related else None
    if not scans and related and tops == {b"/"}:
        scans = await _scan_changes(guests, mapped)
    old, new = scans or await _both(guests, GuestScanner.scan, tops)

    def sort_out() -> None:
        for path in old.keys() | new.keys():
            before, after = old.get(path), new.get(path)
            same = related and after and before == after and after.stamp is not None and after.inode not in mapped
            if same or not wanted(path):
                continue
            if not before or not after or _outline(before) != _outline(after):
                differing.append(path)
            elif after.is_file:
                doubtful.append(path)

    await in_thread(sort_out)
    for at in range(0, len(doubtful), _HASHED_AT_ONCE):
        paths = doubtful[at : at + _HASHED_AT_ONCE]
        digests = await _both(guests, GuestScanner.digests, paths)
        differing += [path for path, before, after in zip(paths, *digests, strict=True) if before != after]
    return Comparison(old, new, sorted(differing))


def _outline(entry: ScannedFile) -> tuple[object, ...]:
    return entry.mode, entry.owner, entry.group, entry.size if entry.is_file else entry.target


async def _scan_written(guests: _Pair, tops: set[bytes]) -> list[dict[bytes, ScannedFile]] | None:
    """Scan only the folders that either guest has written to. None unless both know theirs."""
    old, new = await _both(guests, GuestScanner.written_folders)
    if old is None or new is None or sum(map(len, into := {*old, *new})) > _MAX_PATH_BYTES:
        return None
    scans = await _both(guests, GuestScanner.scan, tops, list(into))
    folders = [{path for path, entry in entries.items() if entry.is_folder} for entries in scans]
    # A folder that one guest has removed is untouched in the other, so it was not entered.
    for guest, entries, own, others in zip(guests, scans, folders, folders[::-1], strict=True):
        if unentered := own - others - into:
            entries |= await guest.scan(unentered)
    return scans


async def _scan_changes(guests: _Pair, mapped: set[int]) -> list[dict[bytes, ScannedFile]] | None:
    """Scan only the folders that lead to a changed inode. None unless that finds every name of every one."""
    try:
        old_runs, new_runs = await _both(guests, GuestScanner.inode_runs)
    except (InvalidRequest, NotFound, Forbidden):
        return None
    runs = {first for first, _ in old_runs ^ new_runs} | {inode - (inode - 1) % 16 for inode in mapped}
    if len(runs) > _MAX_RUNS:
        return None
    tables = await _both(guests, GuestScanner.inodes, list(runs))
    changed = {number for number, _, _ in tables[0] ^ tables[1]} | mapped
    hints = await _both(guests, GuestScanner.locate, list(changed))
    into = list({b"/"} | {folder for paths in hints for path in paths for folder in (path, *parents(path))})
    scans = await _both(guests, GuestScanner.scan, [b"/"], into)
    # All that a folder holds is new, or gone, if it was made, removed or moved.
    folders = [{(path, entry.inode) for path, entry in entries.items() if entry.is_folder} for entries in scans]
    moved = {path for path, _ in folders[0] ^ folders[1]}
    tops = {path for path in moved if moved.isdisjoint(parents(path))}
    for guest, entries, table in zip(guests, scans, tables, strict=True):
        entries |= await guest.scan(tops)
        seen = Counter(entry.inode for entry in entries.values())
        if any(seen[number] < names for number, names, _ in table if number in changed):
            return None
    return scans


async def _both(guests: _Pair, ask: Callable[..., Awaitable[T]], *arguments: object) -> list[T]:
    return await asyncio.gather(*(ask(guest, *arguments) for guest in guests))
