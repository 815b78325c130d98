"""The `Runtime` of gVisor: which runsc it has, and the sandboxes that it starts ahead of need."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Collection, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from storage.concurrency import BackgroundTasks, in_thread
from storage.errors import StorageError
from storage.maps import Volume
from vmm import bootimage
from vmm.bootimage import BuildError
from vmm.compatibility import Compatibility, incompatibility
from vmm.gvisor import runsc
from vmm.gvisor.guest import GvisorGuest
from vmm.gvisor.images import ImageFiles
from vmm.machine import BootFiles, MachineConfig, MachineError, MonitorUnusable
from vmm.manifest import Manifest
from vmm.monitors.installed import CannotRestore
from vmm.network.policy import Policy
from vmm.runtime import Guest, HostResources, Unsupported

log = logging.getLogger(__name__)

_Kind = tuple[Volume, MachineConfig]
"""What a sandbox is bound to as it is created: its root image and its limits."""


class GvisorRuntime:
    can_keep_stopped = True

    def __init__(self, host: HostResources, given: Path | None, max_images: int, spares: int) -> None:
        self._host, self._given, self._max_kinds, self._per_kind = host, given, max_images, spares
        self._background = BackgroundTasks()
        self._images = ImageFiles(host.folder, host.volumes, max_images, self._background)
        self._runsc: runsc.Runsc | None = None
        self._finding = asyncio.Lock()
        self._version = runsc.DEBIAN_VERSION
        self.spares: dict[_Kind, list[asyncio.Task[GvisorGuest]]] = {}
        """The kind that was least recently used is first."""

    async def look_for_runsc(self) -> None:
        """A user's own is checked at once. Debian's is fetched only when a guest needs it."""
        if self._given:
            self._version = await in_thread(runsc.version, self._given)

    @property
    def compatibilities(self) -> Sequence[Compatibility]:
        return [Compatibility.of_gvisor(self._version)]

    async def accept(self, manifest: Manifest) -> None:
        await self._usable()
        if refusal := incompatibility(self.compatibilities, manifest.compatibility):
            raise CannotRestore(refusal)

    async def boot(
        self, machine_config: MachineConfig, files: BootFiles, disk: Volume, network: Policy | None
    ) -> Guest:
        async with self._new(machine_config) as guest:
            await guest.boot(disk, network, log.info)
        return guest

    async def take(self, manifest: Manifest) -> Guest:
        while waiting := self.spares.get(kind := _kind(manifest)):
            starting = waiting.pop(0)
            # Its failure may be long past. Whatever is still wrong, the start below will say so afresh.
            with suppress(MachineError, StorageError, OSError):
                try:
                    guest = await asyncio.shield(starting)
                except asyncio.CancelledError:
                    self._discard([starting])
                    raise
                if guest.alive:
                    return guest
                self._discard([starting])
        return await self._start(kind)

    def has_spare(self, like: Guest) -> bool:
        return bool(self.spares.get(_kind(like.manifest)))

    def refill(self, like: Guest) -> None:
        self.prepare_for(like.manifest, ())

    def add_spare(self, near: Manifest, wanted: int) -> Awaitable[object] | None:
        for kind, waiting in self.spares.items():
            kept = max(self._per_kind, wanted * (kind == _kind(near)))
            if surplus := waiting[kept:]:
                del waiting[kept:]
                self._discard(surplus)
        waiting = self.spares.get(kind := _kind(near), [])
        if not (0 < len(waiting) < wanted and self._host.volumes.store.space.room() > 0):
            return None
        waiting.append(starting := self._background.start(self._start(kind), awaited=True))
        return starting

    def prepare_for(self, manifest: Manifest, hot: Collection[Guest]) -> list[Guest]:
        kind, refusal = _kind(manifest), incompatibility(self.compatibilities, manifest.compatibility)
        if not refusal and self._host.volumes.store.space.room() > 0:
            waiting = self.spares[kind] = self.spares.pop(kind, [])
            waiting += (self._background.start(self._start(kind), True) for _ in range(self._per_kind - len(waiting)))
            for oldest in list(self.spares)[: -self._max_kinds]:
                self._discard(self.spares.pop(oldest))
        return []

    def image_bytes(self) -> int:
        return self._images.allocated_bytes()

    async def free(self, near: Manifest | None, everything: bool) -> None:
        await self._images.free(near, everything)
        for kind in [each for each in self.spares if each[0] not in self._images.roots]:
            if all(each.done() for each in self.spares[kind]):  # Or its root image may be on its way.
                await asyncio.shield(self._discard(self.spares.pop(kind)))

    async def close(self) -> None:
        while self.spares:
            self._discard(self.spares.popitem()[1])
        await self._background.drain()
        await self._images.free(None, everything=True)

    async def _usable(self) -> runsc.Runsc:
        """After a failure, the next guest tries again."""
        async with self._finding:
            if not self._runsc:
                try:
                    self._runsc = await in_thread(runsc.usable, bootimage.cache_dir(), self._given, log.info)
                except (MonitorUnusable, BuildError) as error:
                    raise Unsupported(str(error)) from error
                self._version = self._runsc.version
            return self._runsc

    @asynccontextmanager
    async def _new(self, machine_config: MachineConfig) -> AsyncIterator[GvisorGuest]:
        """It is closed if the block fails."""
        guest = GvisorGuest(self._host, await self._usable(), self._images, machine_config)
        try:
            yield guest
        except BaseException:
            await guest.close()
            raise

    async def _start(self, kind: _Kind) -> GvisorGuest:
        disk, machine_config = kind
        async with self._new(machine_config) as guest:
            await guest.prepare(disk)
        return guest

    def _discard(self, spares: list[asyncio.Task[GvisorGuest]]) -> asyncio.Task[None]:
        async def close() -> None:
            for guest in await asyncio.gather(*spares, return_exceptions=True):
                if isinstance(guest, GvisorGuest):
                    await guest.close()

        return self._background.start(close())


def _kind(manifest: Manifest) -> _Kind:
    return manifest.disk, manifest.machine_config
