"""Memory images: files that guests map privately, moved from node to node by rewriting only what differs."""

import asyncio
import os
import uuid
from pathlib import Path
from typing import Protocol

from storage.concurrency import in_thread
from storage.errors import BrokenBlob
from storage.maps import Volume
from storage.space import allocated
from storage.volumes import Volumes, punch
from vmm.machine import MachineConfig
from vmm.manifest import Manifest


class MemoryImage:
    """Frozen while it has users. Monitors that wait for a snapshot are not users, and may map it while it moves."""

    def __init__(self, folder: Path, machine_config: MachineConfig, volumes: Volumes) -> None:
        self.path, self.machine_config = folder / uuid.uuid4().hex, machine_config
        self.users = 0
        self.manifest: Manifest | None = None
        """What it holds once `ready` returns. None is all zeros."""
        self._volumes = volumes
        self._moving: asyncio.Task[None] | None = None
        self._file = self.path.open("x+b", buffering=0)
        self._file.truncate(machine_config.memory_mib << 20)

    @property
    def descriptor(self) -> int:
        return self._file.fileno()

    @property
    def moving(self) -> bool:
        return bool(self._moving and not self._moving.done())

    @property
    def idle(self) -> bool:
        return not self.users and not self.moving

    @property
    def invalid(self) -> bool:
        """A move was interrupted, so its contents are unknown."""
        return bool(self._moving and self._moving.done() and (self._moving.cancelled() or self._moving.exception()))

    def holds(self, manifest: Manifest) -> bool:
        same_memory = self.manifest is not None and self.manifest.memory == manifest.memory
        return same_memory and self.machine_config == manifest.machine_config

    def distance(self, manifest: Manifest) -> int:
        """A guess at the bytes that a move would write."""
        if self.manifest and self.manifest.boot == manifest.boot:
            return abs(self.manifest.cumulative_dirty_bytes - manifest.cumulative_dirty_bytes)
        return manifest.memory.size + manifest.cumulative_dirty_bytes

    def move(self, manifest: Manifest) -> None:
        assert self.idle
        old = self.manifest.memory if self.manifest else Volume(manifest.memory.size)
        self.manifest, self._moving = manifest, asyncio.create_task(in_thread(self._rebase, old, manifest.memory))

    async def ready(self) -> None:
        if self._moving:
            await asyncio.shield(self._moving)

    async def remove(self) -> None:
        if self._moving:
            await asyncio.gather(self._moving, return_exceptions=True)
        self.path.unlink()
        await in_thread(self._file.close)

    def _rebase(self, old: Volume, new: Volume) -> None:
        if old.root is None and allocated(self.descriptor):  # On a tmpfs, a boot fills every hole that it touches.
            punch(self.descriptor, 0, new.size)
        try:
            self._volumes.rebase(self.descriptor, old, new)
        except BrokenBlob:
            # An image keeps nothing from collection, so the map of what it held may be gone. Then start from zeros.
            os.ftruncate(self.descriptor, 0)
            os.ftruncate(self.descriptor, new.size)
            self._volumes.rebase(self.descriptor, Volume(new.size), new)


class Images(Protocol):
    def acquire(self, manifest: Manifest) -> MemoryImage:
        """An image that holds, or is on its way to, the manifest's memory."""

    def release(self, image: MemoryImage) -> None: ...
