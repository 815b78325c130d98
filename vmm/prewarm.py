"""Images, and monitors started on them ahead of need, so that a fork pays for neither."""

import asyncio
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field

from storage.concurrency import BackgroundTasks
from storage.errors import StorageError
from vmm.instance import Instance
from vmm.machine import MachineConfig, MachineError, Monitor
from vmm.manifest import Manifest
from vmm.memory.image import MemoryImage
from vmm.monitors.installed import InstalledMonitors
from vmm.runtime import HostResources

_FAR = 64 << 20
"""Past this distance, and while there is room, a new image is better than moving one away from where it is useful."""


@dataclass
class PrewarmPool:
    host: HostResources
    monitors: InstalledMonitors
    max_images: int
    per_image: int
    background: BackgroundTasks
    images: list[MemoryImage] = field(default_factory=list)
    """Least recently used first. Images in use may outnumber `max_images`; idle ones are dropped to meet it."""
    _waiting: dict[MemoryImage, list[asyncio.Task[Instance]]] = field(default_factory=lambda: defaultdict(list))
    _wide: MemoryImage | None = None
    """The one image that may have more than `per_image` monitors waiting."""

    @property
    def full(self) -> bool:
        return len(self.images) >= self.max_images

    def nearest_idle(self, manifest: Manifest) -> MemoryImage | None:
        idle = [each for each in self._ordinary()[::-1] if each.idle and each.machine_config == manifest.machine_config]
        return min(idle, key=lambda image: image.distance(manifest), default=None)

    def acquire(self, manifest: Manifest) -> MemoryImage:
        """An image that holds, or is on its way to, the manifest's memory."""
        holders = [image for image in self._ordinary() if image.holds(manifest)]
        # Siblings share one. If they took the idle one as well, the pool would build another in its place.
        image = max(holders, key=lambda holder: (holder.users, holder.idle), default=None)
        image = image or self.nearest_idle(manifest)
        if self._wide and self._wide_serves(manifest) and not (image and self.has_spare(image)):
            image = self._wide
        elif image is None or (not holders and image.distance(manifest) > _FAR and not self.full):
            image = self.add(manifest.machine_config)
        if not image.holds(manifest):
            image.move(manifest)
        self.images.remove(image)
        self.images.append(image)
        image.users += 1
        return image

    def release(self, image: MemoryImage) -> None:
        image.users -= 1
        idle = [image for image in self.images if image.idle]
        # One idle image stays even over the limit, or a host full of sandboxes would build one for every fork.
        surplus = idle[:-1][: max(0, len(self.images) - self.max_images)]
        for image in idle:
            if image.invalid or image in surplus:
                self.images.remove(image)
                self.background.start(self._remove(image))

    def add(self, machine_config: MachineConfig) -> MemoryImage:
        self.images.append(image := MemoryImage(self.host.folder, machine_config, self.host.volumes))
        return image

    async def take(self, image: MemoryImage, monitor: Monitor) -> Instance:
        """A process of `monitor` on `image` that waits for a snapshot."""
        while self._waiting[image]:
            starting = self._waiting[image].pop(0)
            # Its failure may be long past. Whatever is still wrong, the start below will say so afresh.
            with suppress(MachineError, StorageError, OSError):
                try:
                    instance = await asyncio.shield(starting)
                except asyncio.CancelledError:
                    self._waiting[image].append(starting)
                    raise
                # The image may have moved here from a node of another release.
                if instance.alive and instance.monitor is monitor:
                    return instance
                self.background.start(instance.close())
        return await self._start(image, monitor)

    def has_spare(self, image: MemoryImage) -> bool:
        return bool(self._waiting.get(image))

    def refill(self, image: MemoryImage) -> None:
        while self._add_spare(image, self.per_image):
            pass

    def add_spare(self, near: Manifest, wanted: int) -> asyncio.Task[Instance] | None:
        """On an idle image, which is then kept for the forks that find no monitor on their own."""
        if wide := self._wide:
            stays = wanted > self.per_image and wide.idle and self._wide_serves(near)
            if surplus := (waiting := self._waiting.get(wide, []))[(kept := wanted if stays else self.per_image) :]:
                del waiting[kept:]
                self.background.start(self._close(surplus))
            self._wide = wide if stays else None
        if not self._wide and wanted > self.per_image > 0:
            idle = self.nearest_idle(near)
            self._wide = idle if idle and idle.distance(near) <= _FAR else None  # No fork would take a far one's.
        return self._add_spare(self._wide, wanted) if self._wide else None

    def _ordinary(self) -> list[MemoryImage]:
        wide = self._wide if self._wide and self.has_spare(self._wide) else None
        return [image for image in self.images if image is not wide and not image.invalid]

    def _wide_serves(self, manifest: Manifest) -> bool:
        image = self._wide
        if not image or image not in self.images or image.invalid or not self.has_spare(image):
            return False
        near = image.machine_config == manifest.machine_config and image.distance(manifest) <= _FAR
        return image.holds(manifest) or (image.idle and near)

    def _add_spare(self, image: MemoryImage, wanted: int) -> asyncio.Task[Instance] | None:
        """With the release that restores what the image holds."""
        monitor = self.monitors.installed(image.manifest) if image.manifest else self.host.monitor
        if not (monitor and len(self._waiting[image]) < wanted and self.host.volumes.store.space.room() > 0):
            return None
        self._waiting[image].append(starting := self.background.start(self._start(image, monitor)))
        return starting

    async def free(self, near: Manifest | None, everything: bool) -> None:
        """Remove the unused images whose snapshot has left this host, or all. One stays if it is close to `near`."""
        kept, store, removals = near and self.nearest_idle(near), self.host.volumes.store, []
        for image in [each for each in self.images if not each.users]:
            stored = image.manifest and store.size(image.manifest.state)
            if (everything or not stored) and not (near and image is kept and image.distance(near) <= _FAR):
                self.images.remove(image)
                removal = self.background.start(self._remove(image))
                if image.idle:  # A move may be waiting for a repository.
                    removals.append(removal)
        if removals:
            await asyncio.wait(removals)

    async def close(self) -> None:
        images, self.images = self.images, []
        await asyncio.gather(*map(self._remove, images))

    async def _start(self, image: MemoryImage, monitor: Monitor) -> Instance:
        instance = Instance(self.host, image, monitor)
        try:
            await instance.prepare()
        except BaseException:
            await instance.close()
            raise
        return instance

    async def _remove(self, image: MemoryImage) -> None:
        await self._close(self._waiting.pop(image, []))
        await image.remove()

    async def _close(self, spares: list[asyncio.Task[Instance]]) -> None:
        for instance in await asyncio.gather(*spares, return_exceptions=True):
            if isinstance(instance, Instance):
                await instance.close()
