"""The actions that change files. They run no program of the guest's, and return a report of what they did."""

import posixpath
from contextlib import suppress
from dataclasses import dataclass

from envd.protocol import Refused
from treesearch.actions import Content, Patch, Write
from treesearch.worker import transfers
from treesearch.worker.patches import BadPatch, FilePatch, apply, parse
from treesearch.worker.transfers import Call
from vmm.tasks import in_thread

MAX_PATCHED = 64 << 20
"""Bytes of all the files that one patch changes."""


@dataclass(frozen=True)
class _File:
    data: bytes
    mode: int | None


async def write(call: Call, action: Write) -> str:
    for path, file in action.write.items():
        content = Content(text=file) if isinstance(file, str) else file
        await transfers.write(call, _within(action.cwd, path), content.data(), content.mode, action.user)
    return ""


async def patch(call: Call, action: Patch) -> str:
    draft = _Draft(call, action.cwd, action.user)
    report = [await draft.apply(change) for change in await in_thread(parse, action.patch)]
    await draft.save()
    return "".join(report)


def _within(cwd: str | None, path: str) -> str:
    return path if path.startswith("~/") else posixpath.join(cwd or "", path)


class _Draft:
    """The files as a patch would leave them. The guest sees nothing of it before `save`."""

    def __init__(self, call: Call, cwd: str | None, user: str | None) -> None:
        self._call, self._cwd, self._user = call, cwd, user
        self._before: dict[str, _File | None] = {}
        self._after: dict[str, _File | None] = {}
        self._room = MAX_PATCHED

    async def apply(self, change: FilePatch) -> str:
        source, target = change.old, change.new
        if source and target and source != target and not (change.renames or change.copies):
            source = target = target if await self._load(target) else source  # As in `diff -u file.orig file`.
        old = await self._load(source) if source else None
        if source and not old and (not change.hunks or any(hunk.old for hunk in change.hunks)):
            raise BadPatch(f"{source}: no such file in {self._cwd or 'the default folder'}; check the path and `cwd`")
        if target and target != source and (existing := await self._load(target)) and existing.data:
            raise BadPatch(f"{target}: the patch makes this file, but it exists")
        data = await in_thread(apply, change, old.data if old else b"")
        if not target and change.hunks and data:
            raise BadPatch(f"{source}: the patch deletes this file, but it holds more than the patch shows")
        if source and not change.copies:
            self._after[source] = None
        if target:
            self._after[target] = _File(data, change.mode or (old.mode if old else None))
        return f"{'deleted' if not target else 'patched' if old else 'created'} {target or source}\n"

    async def save(self) -> None:
        done, made = [], []
        try:
            for path, file in sorted(self._after.items(), key=lambda item: item[1] is not None):  # Deletions first.
                if file == self._before[path]:
                    continue
                if not self._before[path]:
                    made += await self._missing_folders(path)
                await self._store(path, file)
                done.append(path)
        except Refused:
            for path in sorted([*done, *made], key=lambda path: self._before.get(path) is not None):
                with suppress(Refused):
                    await self._store(path, self._before.get(path))
            raise

    async def _load(self, path: str) -> _File | None:
        if path not in self._before:
            self._before[path] = self._after[path] = await self._fetch(path)
        return self._after[path]

    async def _fetch(self, path: str) -> _File | None:
        if not (entry := await self._stat(path)):
            return None
        data = await transfers.read_small(self._call, _within(self._cwd, path), self._room, self._user)
        if data is None:
            raise BadPatch(f"{path}: the files of one patch are limited to {MAX_PATCHED >> 20} MiB in all")
        self._room -= len(data)
        is_link = transfers.field(entry, "type", str) == "symlink"
        return _File(data, None if is_link else transfers.field(entry, "mode", int))

    async def _stat(self, path: str) -> object:
        try:
            return await self._call("stat", path=_within(self._cwd, path), user=self._user)
        except Refused as error:
            if error.code not in ("ENOENT", "ENOTDIR"):
                raise
            return None

    async def _missing_folders(self, path: str) -> list[str]:
        missing = []
        while (path := posixpath.dirname(path)).strip("/") and not await self._stat(path):
            missing.append(path)
        return missing

    async def _store(self, path: str, file: _File | None) -> None:
        path = _within(self._cwd, path)
        if file:
            await transfers.write(self._call, path, file.data, file.mode, self._user)
        else:
            await self._call("remove", path=path, user=self._user)
