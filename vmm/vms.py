"""The `Runtime` of virtual machines: each guest is a monitor on an image of its memory."""

import os
from collections.abc import Awaitable, Collection, Sequence

from storage.concurrency import BackgroundTasks
from storage.maps import Volume
from vmm.compatibility import Compatibility
from vmm.instance import Instance
from vmm.machine import BootFiles, MachineConfig
from vmm.manifest import Manifest
from vmm.monitors.installed import InstalledMonitors
from vmm.network.policy import Policy
from vmm.prewarm import PrewarmPool
from vmm.runtime import Guest, HostResources


class VmRuntime:
    def __init__(self, host: HostResources, monitors: InstalledMonitors, max_images: int, spares: int) -> None:
        self._host, self._monitors = host, monitors
        self.prewarm = PrewarmPool(host, monitors, max_images, spares, BackgroundTasks())

    @property
    def compatibilities(self) -> Sequence[Compatibility]:
        return self._monitors.compatibilities

    @property
    def can_keep_stopped(self) -> bool:
        return self._host.monitor.pause_stops_clock

    async def accept(self, manifest: Manifest) -> None:
        await self._monitors.choose(manifest)

    async def boot(
        self, machine_config: MachineConfig, files: BootFiles, disk: Volume, network: Policy | None
    ) -> Guest:
        image = self.prewarm.add(machine_config)
        image.users += 1
        instance = Instance(self._host, image)
        instance.placement.images = self.prewarm
        try:
            await instance.boot(files, disk, network)
        except BaseException:
            await instance.close()
            raise
        return instance

    async def take(self, manifest: Manifest) -> Guest:
        monitor, image = self._monitors.installed(manifest), self.prewarm.acquire(manifest)
        try:
            assert monitor, "the snapshot was not accepted"
            instance = await self.prewarm.take(image, monitor)
        except BaseException:
            self.prewarm.release(image)
            raise
        instance.placement.images = self.prewarm
        return instance

    def has_spare(self, like: Guest) -> bool:
        return isinstance(like, Instance) and self.prewarm.has_spare(like.image)

    def refill(self, like: Guest) -> None:
        if isinstance(like, Instance) and like.image in self.prewarm.images:
            self.prewarm.refill(like.image)

    def add_spare(self, near: Manifest, wanted: int) -> Awaitable[object] | None:
        return self.prewarm.add_spare(near, wanted)

    def prepare_for(self, manifest: Manifest, hot: Collection[Guest]) -> list[Guest]:
        prewarm, images = self.prewarm, self.prewarm.images
        if idle := prewarm.nearest_idle(manifest):
            prewarm.refill(idle)
        elif self._host.volumes.store.space.room() < manifest.memory.size:
            pass  # The disk has better uses.
        elif any(not (each.users or each.idle) and each.machine_config == manifest.machine_config for each in images):
            pass  # One is on its way.
        elif not prewarm.full:
            image = prewarm.add(manifest.machine_config)
            image.move(manifest)
            prewarm.refill(image)
        else:
            for image in prewarm.images[:-1]:
                holders: list[Guest] = [each for each in hot if isinstance(each, Instance) and each.image is image]
                if len(holders) == image.users:
                    prewarm.refill(image)
                    return holders
        return []

    def image_bytes(self) -> int:
        return sum(os.fstat(image.descriptor).st_blocks for image in self.prewarm.images) * 512

    async def free(self, near: Manifest | None, everything: bool) -> None:
        await self.prewarm.free(near, everything)

    async def close(self) -> None:
        await self.prewarm.background.drain()
        await self.prewarm.close()
