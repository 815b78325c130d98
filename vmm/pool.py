"""Every guest on one host: a cap on how many there are, and the stopped ones that are kept to be used again."""

import asyncio
import math
import os
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Literal

from storage.concurrency import BackgroundTasks
from storage.maps import Volume
from vmm.instance import HostResources, Instance
from vmm.machine import BootFiles, MachineConfig, MachineError, MachineGone, MachineStalled, Monitor
from vmm.manifest import Manifest
from vmm.monitors.installed import InstalledMonitors
from vmm.network.policy import Policy
from vmm.prewarm import PrewarmPool

Start = Literal["hot", "warmed", "cold"]

_MONITOR_BYTES = 48 << 20
"""What a stopped monitor is taken to cost besides its guest's private pages."""
MOST_PRIVATE_BYTES = 32 << 20
"""Every capture reads all of a guest's private pages, so past this a restore is the better start."""
_LONG_STEP, _AFTER_REPLY = 0.5, 0.005


class PoolFull(MachineError):
    """No guest ended in time to make room for another."""


@dataclass(frozen=True)
class Limits:
    guests: int
    wait_seconds: float
    hot_bytes: int
    images: int
    spares_per_image: int


@dataclass
class _Slot:
    """One unit of the cap. A guest that opens beside another shares its slot, if no other is free."""

    guests: int = 0


class Pool:
    def __init__(self, host: HostResources, limits: Limits, monitors: InstalledMonitors) -> None:
        self.host, self.monitors = host, monitors
        self.running: dict[Instance, _Slot] = {}
        self.hot_vms: dict[Instance, Start] = {}
        """Stopped guests, oldest first. One that has not run since its capture is its node."""
        self._limits = limits
        self._background = BackgroundTasks()
        self._prewarm = PrewarmPool(host, monitors, limits.images, limits.spares_per_image, self._background)
        self._free_slots = asyncio.Semaphore(limits.guests)
        self._taken_slots = 0
        self._ending: set[asyncio.Task[None]] = set()
        self._refill_timers: dict[Instance, asyncio.TimerHandle] = {}

    async def fork(
        self, manifest: Manifest, network: Policy | None = None, beside: Instance | None = None, reuse: bool = True
    ) -> tuple[Instance, Start]:
        """A running guest in the manifest's state. One `beside` another never waits for a slot."""
        monitor = await self.monitors.choose(manifest)
        async with self._slot(self.running[beside] if beside and self._free_slots.locked() else None) as slot:
            instance, start = await self._start(manifest, monitor, network, reuse)
            self.running[instance] = slot
        return instance, start

    async def preload(self, manifest: Manifest) -> None:
        """Keep a fork that has yet to run, and so cannot go stale."""
        monitor = await self.monitors.choose(manifest)
        async with self._slot() as slot:
            async with self._closing_on_error(await self._take_spare(manifest, monitor)) as instance:
                await instance.preload(manifest)
            self.running[instance] = slot
        self._refill_in(0, instance)
        self.keep_hot(instance, "warmed")

    async def boot(
        self, machine_config: MachineConfig, files: BootFiles, disk: Volume, network: Policy | None = None
    ) -> Instance:
        async with self._slot() as slot:
            await self._make_room()
            image = self._prewarm.add(machine_config)
            image.users += 1
            async with self._closing_on_error(Instance(self.host, image)) as instance:
                await instance.boot(files, disk, network)
            self.running[instance] = slot
        return instance

    def keep_hot(self, instance: Instance, start: Start = "hot") -> None:
        """Keep a stopped guest for the next fork of its manifest, if it is worth its memory."""
        self._release(self.running.pop(instance))
        self.hot_vms[instance] = start
        instance.machine.set_idle(True)
        if instance in self._refill_timers:
            self._refill_in(_AFTER_REPLY, instance)
        if instance.private_bytes > MOST_PRIVATE_BYTES:
            self._evict(instance)
        elif instance.stale_at < math.inf:
            asyncio.get_running_loop().call_later(instance.stale_at - time.monotonic(), self._evict_stale)
        # The service holds a copy of each one's private pages.
        while sum(_MONITOR_BYTES + 2 * hot.private_bytes for hot in self.hot_vms) > self._limits.hot_bytes:
            self._evict(next(iter(self.hot_vms)))

    def terminate(self, instance: Instance) -> asyncio.Task[None]:
        """End a running guest. The caller need not wait."""
        self._release(self.running.pop(instance))
        return self._end(instance)

    async def evict_hot(self, states: set[str]) -> None:
        """End the hot guests whose manifests have one of these states."""
        await asyncio.gather(*(self._evict(each) for each in list(self.hot_vms) if each.manifest.state in states))

    async def free_images(self, near: Manifest, everything: bool) -> None:
        await self._prewarm.free(near, everything)

    def image_bytes(self) -> int:
        return sum(os.fstat(image.descriptor).st_blocks for image in self._prewarm.images) * 512

    async def drop_idle(self) -> None:
        """End the hot guests, and remove the images that no running guest needs."""
        await asyncio.shield(asyncio.gather(*map(self._evict, list(self.hot_vms))))
        await self._prewarm.free(None, everything=True)

    def prepare_for(self, manifest: Manifest) -> None:
        """In the background, get an idle image and its monitors ready for a fork somewhere near `manifest`."""
        if idle := self._prewarm.nearest_idle(manifest):
            self._prewarm.refill(idle)
        elif self.host.volumes.store.space.room() < manifest.memory.size:
            pass  # The disk has better uses.
        elif any(not image.users and image.machine_config == manifest.machine_config for image in self._prewarm.images):
            pass  # One is on its way.
        elif not self._prewarm.full:
            image = self._prewarm.add(manifest.machine_config)
            image.move(manifest)
            self._prewarm.refill(image)
        else:
            for image in self._prewarm.images[:-1]:
                holders = [instance for instance in self.hot_vms if instance.image is image]
                if len(holders) == image.users:
                    self._prewarm.refill(image)
                    for instance in holders:
                        self._evict(instance)
                    break

    async def close(self) -> None:
        for timer in self._refill_timers.values():
            timer.cancel()
        for instance in list(self.running):
            self.terminate(instance)
        for instance in list(self.hot_vms):
            self._evict(instance)
        await self._background.drain()
        await self._prewarm.close()

    async def _start(
        self, manifest: Manifest, monitor: Monitor, network: Policy | None, reuse: bool
    ) -> tuple[Instance, Start]:
        """A monitor may have been lost while it was idle. Its guest has been given no work, so another can stand in."""
        for _ in range(2):
            with suppress(MachineGone, MachineStalled):
                hot = await self._resume_hot(manifest, network) if reuse else None
                return hot or (await self._restore(manifest, monitor, network), "cold")
        return await self._restore(manifest, monitor, network), "cold"

    async def _resume_hot(self, manifest: Manifest, network: Policy | None) -> tuple[Instance, Start] | None:
        self._evict_stale()
        for instance in [each for each in self.hot_vms if each.manifest.state == manifest.state]:
            if instance.manifest == manifest:
                start = self.hot_vms.pop(instance)
                async with self._closing_on_error(instance):
                    await instance.set_fork_network(network)
                    await instance.resume()
                return instance, start
        return None

    async def _restore(self, manifest: Manifest, monitor: Monitor, network: Policy | None) -> Instance:
        async with self._closing_on_error(await self._take_spare(manifest, monitor)) as instance:
            await instance.set_fork_network(network)
            await instance.restore(manifest)
        # Starting a monitor slows the guest beside it, so while a spare is left, that waits for a quiet moment.
        self._refill_in(_LONG_STEP if self._prewarm.has_spare(instance.image) else 0, instance)
        return instance

    async def _take_spare(self, manifest: Manifest, monitor: Monitor) -> Instance:
        await self._make_room()
        image = self._prewarm.acquire(manifest)
        try:
            return await self._prewarm.take(image, monitor)
        except BaseException:
            self._prewarm.release(image)
            raise

    async def _make_room(self) -> None:
        """The cap also counts the guests that are hot, and those whose monitors have yet to exit."""
        while self._taken_slots + len(self.hot_vms) + len(self._ending) > self._limits.guests:
            if self._taken_slots + len(self.hot_vms) > self._limits.guests:
                self._evict(next(iter(self.hot_vms)))
            else:
                await asyncio.wait(self._ending, return_when=asyncio.FIRST_COMPLETED)

    def _refill_in(self, seconds: float, instance: Instance) -> None:
        def refill() -> None:
            del self._refill_timers[instance]
            if instance.image in self._prewarm.images:
                self._prewarm.refill(instance.image)
            with suppress(OSError):  # It only saves the next fork some time.
                self.prepare_for(instance.manifest)

        if timer := self._refill_timers.get(instance):
            timer.cancel()
        self._refill_timers[instance] = asyncio.get_running_loop().call_later(seconds, refill)

    @asynccontextmanager
    async def _slot(self, shared: _Slot | None = None) -> AsyncIterator[_Slot]:
        """A slot under the cap, which is given back here only if the block fails."""
        slot = shared or _Slot()
        if not shared:
            try:
                async with asyncio.timeout(self._limits.wait_seconds):
                    await self._free_slots.acquire()
            except TimeoutError:
                waited = f"all {self._limits.guests} VMs stayed busy for {self._limits.wait_seconds:g} s"
                raise PoolFull(f"{waited}; close some sandboxes or raise max_vms") from None
            self._taken_slots += 1
        slot.guests += 1
        try:
            yield slot
        except BaseException:
            self._release(slot)
            raise

    def _release(self, slot: _Slot) -> None:
        slot.guests -= 1
        if not slot.guests:
            self._taken_slots -= 1
            self._free_slots.release()

    def _evict(self, instance: Instance) -> asyncio.Task[None]:
        del self.hot_vms[instance]
        return self._end(instance)

    def _end(self, instance: Instance) -> asyncio.Task[None]:
        self._ending.add(task := self._background.start(self._close(instance)))
        task.add_done_callback(self._ending.remove)
        return task

    def _evict_stale(self) -> None:
        for instance in [each for each in self.hot_vms if each.stale_at <= time.monotonic() or not each.alive]:
            self._evict(instance)

    @asynccontextmanager
    async def _closing_on_error(self, instance: Instance) -> AsyncIterator[Instance]:
        try:
            yield instance
        except BaseException:
            await self._close(instance)
            raise

    async def _close(self, instance: Instance) -> None:
        try:
            await instance.close()
        finally:
            self._prewarm.release(instance.image)
