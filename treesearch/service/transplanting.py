"""Copying declared paths from a guest that is not trusted into one that is."""

import fnmatch
import os
import re
from collections.abc import Iterable

from treesearch.service.comparing import Comparison, compare
from treesearch.service.context import Guest
from treesearch.service.files import read_file, write_file
from treesearch.service.scanning import parents, resolve
from vmm.tasks import in_thread


class _Rules:
    def __init__(self, roots: set[bytes], exclude: Iterable[str], reserved: set[bytes]) -> None:
        self._roots, self._reserved = roots, reserved
        globs = [glob.rstrip("/").removeprefix("./").removeprefix("**/") for glob in exclude]
        # A bare glob is held to the name, or `test_*.py` would take in /test_repo/main.py.
        self._names = _any_of(glob for glob in globs if "/" not in glob)
        self._paths = _any_of(glob if glob.startswith("/") else f"*/{glob}" for glob in globs if "/" in glob)
        self.reserved_folders = {folder for path in reserved for folder in parents(path)}

    def allow(self, path: bytes) -> bool:
        """Whether the path is inside a root, with nothing excluded on the way down from the nearest one."""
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


async def transplant(source: Guest, clean: Guest, paths: list[str], exclude: list[str], reserved: list[str]) -> None:
    """Make `paths` in `clean` as they are in `source`, but for what is excluded or `reserved` for the grader."""
    resolved = [path for path, _ in await resolve(clean, [path.encode() for path in paths + reserved])]
    roots = set(resolved[: len(paths)])
    rules = _Rules(roots, exclude, set(resolved[len(paths) :]))
    found = await compare(clean, source, roots, wanted=rules.allow)
    removals, copies = await in_thread(_plan, found, rules)
    for path in removals:
        await clean.call("remove", path=os.fsdecode(path), user="root")
    links = []
    for path in copies:
        entry = found.new[path]
        if entry.is_file:
            await write_file(clean, os.fsdecode(path), read_file(source, os.fsdecode(path), "root"), user="root")
        elif entry.target:
            links.append(path)
        elif not entry.is_folder:
            continue
        await clean.call("place", path=path, mode=entry.mode, owner=entry.owner, group=entry.group, target=entry.target)
    # A link out of the roots, to something yet to come or to the grader's folder could pass its files off as answers.
    for link, (destination, exists) in zip(links, await resolve(clean, links), strict=True):
        if not (exists and rules.allow(destination)) or destination in rules.reserved_folders:
            await clean.call("remove", path=os.fsdecode(link), user="root")


def _plan(found: Comparison, rules: _Rules) -> tuple[list[bytes], list[bytes]]:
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
