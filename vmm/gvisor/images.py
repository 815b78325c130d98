"""The files that runsc starts from, made out of the store and kept for the next fork.

A container takes hard links to them, so any may be dropped at any time.
"""

import asyncio
import os
import shutil
import tempfile
import threading
import uuid
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Generic, TypeVar

from storage.concurrency import BackgroundTasks, in_thread
from storage.errors import BrokenBlob
from storage.maps import Volume
from storage.space import allocated
from storage.volumes import Volumes
from vmm.gvisor import checkpoints, spec
from vmm.gvisor.checkpoints import Checkpoint
from vmm.manifest import Manifest

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")


@dataclass(frozen=True)
class _Entry(Generic[T]):
    folder: Path
    made: asyncio.Future[T]


class FolderCache(Generic[K, T]):
    """Folders of files that never change, each with a value. The least recently used go first."""

    def __init__(self, home: Path, most: int, background: BackgroundTasks) -> None:
        self._home, self._most, self._background = home, most, background
        self._entries: dict[K, _Entry[T]] = {}

    def __iter__(self) -> Iterator[K]:
        return iter(self._entries)

    async def link(self, key: K, target: Path, make: Callable[[Path], T]) -> T:
        """Put the files in `target`. If they are not here, `make` fills a folder, in a thread, for all who wait."""
        while True:
            if not (entry := self._entries.pop(key, None)):
                folder = self._new_folder()
                entry = _Entry(folder, self._background.start(in_thread(make, folder), awaited=True))
            self._keep(key, entry)
            await asyncio.wait([entry.made])
            if entry.made.exception() and self._entries.get(key) is entry:
                self.drop(key)
            value = entry.made.result()
            if self._entries.get(key) is entry:
                _link_files(entry.folder, target)
                return value

    def add(self, key: K, files: list[Path], value: T) -> None:
        self.drop(key)
        try:
            entry = _Entry[T](self._new_folder(), asyncio.Future())
            entry.made.set_result(value)
            self._keep(key, entry)
            for file in files:
                os.link(file, entry.folder / file.name)
        except OSError:  # It only saves a later fork some time.
            self.drop(key)

    def drop(self, key: K) -> asyncio.Task[None] | None:
        """Returns the removal, unless that has to wait for the making, which may be waiting for a repository."""

        async def remove(entry: _Entry[T]) -> None:
            await asyncio.wait([entry.made])
            await in_thread(shutil.rmtree, entry.folder, True)

        if entry := self._entries.pop(key, None):
            removal = self._background.start(remove(entry))
            return removal if entry.made.done() else None
        return None

    def allocated_bytes(self) -> int:
        total = 0
        for entry in self._entries.values():
            with suppress(OSError):
                total += sum(map(allocated, entry.folder.iterdir()))
        return total

    def _new_folder(self) -> Path:
        (folder := self._home / f"image-{uuid.uuid4().hex}").mkdir()
        return folder

    def _keep(self, key: K, entry: _Entry[T]) -> None:
        self._entries[key] = entry
        for oldest in [each for each, other in self._entries.items() if other.made.done()][: -self._most]:
            self.drop(oldest)


def _link_files(source: Path, target: Path) -> None:
    for file in source.iterdir():
        os.link(file, target / file.name)


class SlotFile:
    """A memory volume as a file, which goes from node to node by rewriting only where their maps differ."""

    def __init__(self, folder: Path, size: int) -> None:
        self.state = ""
        """Of the node that it was last moved to."""
        self._file, name = tempfile.mkstemp(dir=folder)
        weakref.finalize(self, os.close, self._file)
        os.unlink(name)
        os.ftruncate(self._file, size)
        self._holds: Volume | None = Volume(size)
        self._lock = threading.Lock()

    def allocated_bytes(self) -> int:
        return allocated(self._file)

    def load(self, volumes: Volumes, manifest: Manifest, folder: Path) -> Checkpoint:
        """Blocks."""
        with self._lock:
            old, self._holds, self.state = self._holds, None, manifest.state
            if old:
                with suppress(BrokenBlob):  # A file keeps nothing from collection, so its map may be gone.
                    volumes.rebase(self._file, old, manifest.memory)
                    self._holds = manifest.memory
            if not self._holds:
                os.ftruncate(self._file, 0)
                os.ftruncate(self._file, manifest.memory.size)
                volumes.rebase(self._file, Volume(manifest.memory.size), manifest.memory)
                self._holds = manifest.memory
            return checkpoints.load(volumes, manifest.state, self._file, folder)


class ImageFiles:
    def __init__(self, home: Path, volumes: Volumes, most: int, background: BackgroundTasks) -> None:
        self._home, self._volumes, self._most = home, volumes, most
        self.roots = FolderCache[Volume, None](home, most, background)
        self.checkpoints = FolderCache[str, Checkpoint](home, most, background)
        """By `Manifest.state`."""
        self._slot_files: dict[tuple[str, int], SlotFile] = {}
        """One for each boot, whose descendants are alike. A file is closed once nothing uses it."""

    async def link_root(self, disk: Volume, target: Path) -> None:
        def make(folder: Path) -> None:
            with (folder / spec.ROOT_IMAGE).open("wb") as file:
                file.truncate(disk.size)
                self._volumes.rebase(file.fileno(), Volume(disk.size), disk)

        await self.roots.link(disk, target, make)

    async def link_checkpoint(self, manifest: Manifest, target: Path) -> Checkpoint:
        key = manifest.boot, manifest.memory.size
        slots = self._slot_files.pop(key) if key in self._slot_files else SlotFile(self._home, manifest.memory.size)
        self._slot_files[key] = slots
        self._slot_files = dict(list(self._slot_files.items())[-self._most :])
        return await self.checkpoints.link(manifest.state, target, partial(slots.load, self._volumes, manifest))

    def allocated_bytes(self) -> int:
        slots = sum(each.allocated_bytes() for each in self._slot_files.values())
        return slots + self.roots.allocated_bytes() + self.checkpoints.allocated_bytes()

    async def free(self, near: Manifest | None, everything: bool) -> None:
        """Those whose snapshot has left this host, or all. What any fork near `near` needs stays."""

        def is_due(digest: str | None) -> bool:
            return everything or not (digest and self._volumes.store.size(digest))

        states = [each for each in self.checkpoints if is_due(each)]
        disks = [each for each in self.roots if is_due(each.root)]
        removals = [self.checkpoints.drop(each) for each in states if not (near and each == near.state)]
        removals += [self.roots.drop(each) for each in disks if not (near and each == near.disk)]
        for key, file in list(self._slot_files.items()):
            if is_due(file.state) and not (near and key[0] == near.boot):
                del self._slot_files[key]
        await asyncio.gather(*map(asyncio.shield, filter(None, removals)))
