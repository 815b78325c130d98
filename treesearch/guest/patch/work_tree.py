"""The guest's files, as a patch reads and replaces them."""

import posixpath
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from envd.protocol import Refused
from treesearch.guest.files import FileInfo, GuestFiles, within
from treesearch.guest.patch.changes import BadPatch

MAX_PATCHED = 64 << 20
"""Bytes of all the files that one patch reads or copies."""
_MAX_LINKS = 40


@dataclass(frozen=True)
class FileVersion:
    data: bytes
    mode: int | None
    is_link: bool = field(default=False, compare=False)


class WorkTree:
    def __init__(self, files: GuestFiles, cwd: str | None, user: str | None) -> None:
        self._files, self._cwd, self._user = files, cwd, user
        self._entries: dict[str, FileInfo | None] = {}
        self._before: dict[str, FileVersion | None] = {}
        self._room = MAX_PATCHED

    def __str__(self) -> str:
        return self._cwd or "the default folder"

    async def holds(self, path: str) -> bool:
        return await self._type(path) is not None

    async def read(self, path: str) -> FileVersion | None:
        """As it was before the patch. A folder is no file."""
        if path not in self._before:
            self._before[path] = None
            if (entry := await self._stat(self._whole(path))) and entry.type != "directory":
                data = await self._files.read_all(self._whole(path), self._room, self._user)
                self.count(path, self._room + 1 if data is None else len(data))
                is_link = entry.type == "symlink"
                self._before[path] = FileVersion(data or b"", None if is_link else entry.mode, is_link)
        return self._before[path]

    def count(self, path: str, size: int) -> None:
        self._room -= size
        if self._room < 0:
            raise BadPatch(f"{path}: the files of one patch are limited to {MAX_PATCHED >> 20} MiB in all")

    async def save(self, files: dict[str, FileVersion | None], lift_limit: Callable[[], None]) -> None:
        """All of them, or none. A time limit holds only for as long as everything can be put back as it was."""
        changed = {path: file for path, file in files.items() if file != await self.read(path)}
        await self._require_distinct(changed)
        written = {path for path, file in changed.items() if file}
        deleted, needed = changed.keys() - written, {folder for path in written for folder in _folders(path)}
        folders = [path for path in written if await self._type(path) == "directory"]
        for path in folders:
            await self._require_emptied(path, deleted)
        made = [folder for folder in needed if ".." not in folder.split("/") and not await self.holds(folder)]
        # A deleted file cannot get its owner back, so only those that are in the way go before the writes.
        in_the_way = {path for path in deleted if path in needed or written.intersection(_folders(path))}
        # A deleted link cannot be made again at all.
        links = {path for path in deleted if await self._type(path) == "symlink"}
        if blocking := min(links & in_the_way, default=None):
            raise BadPatch(f"{blocking}: a patch cannot put files in place of a link; use a command")
        done: list[str] = []
        try:
            for path in [*sorted(in_the_way), *sorted(written), *sorted(deleted - in_the_way - links), *sorted(links)]:
                if path in deleted:
                    lift_limit()
                if path in folders:
                    await self._store(path, None)
                await self._store(path, changed[path], self._before[path])
                done.append(path)
        except (Refused, TimeoutError):
            lift_limit()
            undone = [(path, self._before[path]) for path in reversed(done)]
            for path, file in [*((folder, None) for folder in [*made, *needed.intersection(deleted, done)]), *undone]:
                with suppress(Refused):
                    await self._store(path, file, changed.get(path))
            raise
        with suppress(Refused):
            await self._remove_emptied({folder for path in deleted for folder in _folders(path)} - needed)

    async def _require_distinct(self, changed: dict[str, FileVersion | None]) -> None:
        """Or the change under one name would undo that under the other."""
        seen: dict[str, str] = {}
        for path, file in changed.items() if len(changed) > 1 else ():
            other = changed[name := seen.setdefault(await self._real(self._whole(path)), path)]
            if (other and other.data) != (file and file.data):
                raise BadPatch(f"{name} and {path} are the same file; use one name for it")

    async def _require_emptied(self, folder: str, deleted: set[str]) -> None:
        for entry in await self._list(folder):
            path = f"{folder}/{entry.name}"
            if entry.type == "directory":
                await self._require_emptied(path, deleted)
            elif path not in deleted:
                raise BadPatch(f"{folder}: the patch makes this file, but it is a folder that holds {path}")
        if not any(path.startswith(f"{folder}/") for path in deleted):
            raise BadPatch(f"{folder}: the patch needs a file here, but it is a folder")

    async def _remove_emptied(self, folders: set[str]) -> None:
        """As git and patch do. A patch of the whole machine leaves them, since /tmp may be one."""
        below = [folder for folder in folders if not folder.startswith(("/", "~")) and ".." not in folder.split("/")]
        if below and await self._real(self._whole(".")) != "/":
            self._entries.clear()
            for folder in sorted(below, reverse=True):
                if await self._type(folder) == "directory" and not await self._list(folder):
                    await self._store(folder, None)

    async def _real(self, path: str) -> str:
        """From the root, and through no link."""
        if not path.startswith("/"):
            start, rest = ("~", path[1:]) if path.partition("/")[0] == "~" else (".", path)
            entry = await self._stat(start)
            path = f"{entry.path if entry else start}/{rest}"
        real, parts, links = "/", path.split("/"), 0
        while parts:
            step = posixpath.normpath(posixpath.join(real, parts.pop(0)))
            entry = await self._stat(step)
            if entry and (target := entry.target) and (links := links + 1) <= _MAX_LINKS:
                real, parts = "/" if target.startswith("/") else real, target.split("/") + parts
            else:
                real = step
        return real

    def _whole(self, path: str) -> str:
        return within(self._cwd, path)

    async def _type(self, path: str) -> str | None:
        entry = await self._stat(self._whole(path))
        return entry.type if entry else None

    async def _list(self, folder: str) -> list[FileInfo]:
        return await self._files.list_folder(self._whole(folder), self._user)

    async def _stat(self, path: str) -> FileInfo | None:
        if path not in self._entries:
            try:
                self._entries[path] = await self._files.stat(path, self._user)
            except Refused as error:
                if error.code not in ("ENOENT", "ENOTDIR"):
                    raise
                self._entries[path] = None
        return self._entries[path]

    async def _store(self, path: str, file: FileVersion | None, replaced: FileVersion | None = None) -> None:
        if not file:
            await self._files.remove(self._whole(path), self._user)
        else:  # Only its owner may give a file a mode, even the one that it has.
            mode = None if replaced and replaced.mode == file.mode else file.mode
            await self._files.write(self._whole(path), file.data, mode, self._user)


def _folders(path: str) -> Iterator[str]:
    while (path := posixpath.dirname(path)).strip("/"):
        yield path
