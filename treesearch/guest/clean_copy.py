"""Copying declared paths from a guest that is not trusted into one that is."""

import fnmatch
import os
import re
import stat
from collections.abc import Iterable
from contextlib import suppress

from storage.concurrency import in_thread
from treesearch.errors import Incompatible, NoSpace
from treesearch.guest.client import GuestClient
from treesearch.guest.file_compare import Comparison, compare
from treesearch.guest.scanner import parents

_LONGEST_PATH = 4000
"""Linux takes 4,095 bytes, and a file is first written under a temporary name."""
_LARGE = 16 << 20


class _CopyRules:
    def __init__(self, roots: set[bytes], exclude: Iterable[str], reserved: set[bytes]) -> None:
        self._roots, self._reserved = roots, reserved
        globs = [glob.rstrip("/").removeprefix("./").removeprefix("**/") for glob in exclude]
        # A bare glob is held to the name, or `test_*.py` would take in /test_repo/main.py.
        self._names = _any_of(glob for glob in globs if "/" not in glob)
        self._paths = _any_of(glob if glob.startswith("/") else f"*/{glob}" for glob in globs if "/" in glob)
        self.reserved_folders = {folder for path in reserved for folder in parents(path)}

    def allow(self, path: bytes) -> bool:
        """Whether the path is inside a root, with nothing excluded on the way down from the nearest one."""
        if len(path) > _LONGEST_PATH:
            return False
        for step in (path, *parents(path)):
            if step in self._reserved:
                return False
            if step in self._roots:
                return True
            if self._names.match(step.rpartition(b"/")[2]) or self._paths.match(step):
                return False
        return False


def _any_of(globs: Iterable[str]) -> re.Pattern[bytes]:
    return re.compile("|".join(map(fnmatch.translate, globs)).encode() or b"(?!)")


async def copy_paths(
    source: GuestClient, clean: GuestClient, paths: list[str], exclude: list[str], reserved: list[str]
) -> bool:
    """Make `paths` in `clean` as they are in `source`, but for what is excluded or `reserved` for the grader.

    Returns whether `source` has lost any of them: removed it, or put something of another kind in its place.
    """
    resolved = [path for path, _ in await clean.scanner.resolve([path.encode() for path in paths + reserved])]
    roots = set(resolved[: len(paths)])
    rules = _CopyRules(roots, exclude, set(resolved[len(paths) :]))
    found = await compare(clean, source, roots, wanted=rules.allow)
    removals, copies = await in_thread(_plan, found, rules)
    for path in removals:
        await clean.files.remove(os.fsdecode(path), user="root")
    links = []
    for path in copies:
        entry = found.new[path]
        if entry.is_file:
            await _copy(source, clean, os.fsdecode(path), entry.size)
        elif entry.target:
            links.append(path)
        elif not entry.is_folder:
            continue
        await clean.files.place(path, entry.mode, entry.owner, entry.group, entry.target)
    # A link out of the roots, to something yet to come or to the grader's folder could pass its files off as answers.
    for link, (destination, exists) in zip(links, await clean.scanner.resolve(links), strict=True):
        if not (exists and rules.allow(destination)) or destination in rules.reserved_folders:
            await clean.files.remove(os.fsdecode(link), user="root")
    kinds = ((found.old.get(path), found.new.get(path)) for path in found.differing)
    return any(old and not (new and stat.S_IFMT(new.mode) == stat.S_IFMT(old.mode)) for old, new in kinds)


async def _copy(source: GuestClient, clean: GuestClient, path: str, size: int) -> None:
    """An agent makes a terabyte of holes in a moment, so those of a large file are not read."""
    extents = None
    if size > _LARGE:
        with suppress(Incompatible):
            extents = await source.files.extents(path)
        needed = size if extents is None else sum(end - start for start, end in extents)
        if needed > (disk := await clean.health()).disk_total - disk.disk_used:
            raise NoSpace(f"{path!r} is too large for the disk of the grader's VM")
    if extents is None:
        await clean.files.write(path, source.files.read(path, "root"), user="root")
        return
    await clean.files.write(path, b"", user="root")
    for start, end in extents:
        async for chunk in source.files.read(path, "root", start, end):
            await clean.files.write_in_place(path, start, chunk)
            start += len(chunk)
    await clean.files.write_in_place(path, size, b"")


def _plan(found: Comparison, rules: _CopyRules) -> tuple[list[bytes], list[bytes]]:
    """What to remove, innermost first, and then what to copy."""
    kept = (path for path in found.old if b"/__pycache__" not in path and not rules.allow(path))
    staying = rules.reserved_folders | {folder for path in kept for folder in parents(path)}
    removals, copies = [], []
    for path in found.differing:
        old, new = found.old.get(path), found.new.get(path)
        if (old and path in rules.reserved_folders) or (path in staying and not (new and new.is_folder)):
            continue
        if old and not (old.is_folder and new and new.is_folder):
            removals.append(path)
        if new:
            copies.append(path)
    return removals[::-1], copies
