"""Every guest on one host: a cap on how many there are, and the stopped ones that are kept to be used again."""

import asyncio
import math
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Literal

from storage.concurrency import BackgroundTasks
from storage.maps import Volume
from vmm.instance import HostResources, Instance
from vmm.machine import BootFiles, MachineConfig, MachineError, Monitor
from vmm.manifest import Manifest
from vmm.monitors.installed import InstalledMonitors
from vmm.network import Policy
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
    guests: int = 0


class Pool:
    def __init__(self, host: HostResources, limits: Limits, restorers: InstalledMonitors) -> None:
        self.host, self.restorers = host, restorers
        self.running: dict[Instance, _Slot] = {}
        self.hot_vms: dict[Instance, Start] = {}
        """Stopped guests, oldest first. One that has not run since its capture is its node."""
        self._limits = limits
        self._background = BackgroundTasks()
        self._spares = PrewarmPool(host, restorers, limits.images, limits.spares_per_image, self._background)
        self._free_seats = asyncio.Semaphore(limits.guests)
        self._taken_seats = 0
        self._restocking: dict[Instance, asyncio.TimerHandle] = {}

    async def fork(
        self, manifest: Manifest, network: Policy | None = None, beside: Instance | None = None, reuse: bool = True
    ) -> tuple[Instance, Start]:
        """A running guest in the manifest's state. If it is to replace another, it shares that one's seat."""
        monitor = await self.restorers.choose(manifest)
        async with self._seat(self.running[beside] if beside else None) as seat:
            parked = await self._unpark(manifest, network) if reuse else None
            instance, start = parked or (await self._restore(manifest, monitor, network), "cold")
            self.running[instance] = seat
        return instance, start

    async def stage(self, manifest: Manifest) -> None:
        """Park a fork that has yet to run, and so cannot go stale."""
        monitor = await self.restorers.choose(manifest)
        async with self._seat() as seat:
            async with self._closing_on_error(await self._take_spare(manifest, monitor)) as instance:
                await instance.stage(manifest)
            self.running[instance] = seat
        self._restock_in(0, instance)
        self.park(instance, "warmed")

    async def boot(
        self, machine_config: MachineConfig, files: BootFiles, disk: Volume, network: Policy | None = None
    ) -> Instance:
        async with self._seat() as seat:
            image = self._spares.add(machine_config)
            image.users += 1
            async with self._closing_on_error(Instance(self.host, image)) as instance:
                await instance.boot(files, disk, network)
            self.running[instance] = seat
        return instance

    def park(self, instance: Instance, start: Start = "hot") -> None:
        """Keep a stopped guest for the next fork of its manifest, if it is worth its memory."""
        self._leave(self.running.pop(instance))
        self.hot_vms[instance] = start
        if instance in self._restocking:
            self._restock_in(_AFTER_REPLY, instance)
        if instance.private_bytes > MOST_PRIVATE_BYTES:
            self._evict(instance)
        elif instance.stale_at < math.inf:
            asyncio.get_running_loop().call_later(instance.stale_at - time.monotonic(), self._evict_stale)
        # The service holds a copy of each one's private pages.
        while sum(_MONITOR_BYTES + 2 * parked.private_bytes for parked in self.hot_vms) > self._limits.hot_bytes:
            self._evict(next(iter(self.hot_vms)))

    def retire(self, instance: Instance) -> asyncio.Task[None]:
        """End a running guest. The caller need not wait."""
        self._leave(self.running.pop(instance))
        return self._background.start(self._close(instance))

    async def forget(self, states: set[str]) -> None:
        """End the parked guests whose manifests have one of these states."""
        await asyncio.gather(*(self._evict(each) for each in list(self.hot_vms) if each.manifest.state in states))

    def prepare_for(self, manifest: Manifest) -> None:
        """In the background, get an idle image and its monitors ready for a fork somewhere near `manifest`."""
        if idle := self._spares.idle_images(manifest.machine_config):
            self._spares.refill(min(idle, key=lambda image: image.distance(manifest)))
        elif any(not image.users and image.machine_config == manifest.machine_config for image in self._spares.images):
            pass  # One is on its way.
        elif not self._spares.full:
            image = self._spares.add(manifest.machine_config)
            image.move(manifest)
            self._spares.refill(image)
        else:
            for image in self._spares.images[:-1]:
                holders = [instance for instance in self.hot_vms if instance.image is image]
                if len(holders) == image.users:
                    self._spares.refill(image)
                    for instance in holders:
                        self._evict(instance)
                    break

    async def close(self) -> None:
        for timer in self._restocking.values():
            timer.cancel()
        for instance in list(self.running):
            self.retire(instance)
        for instance in list(self.hot_vms):
            self._evict(instance)
        await self._background.drain()
        await self._spares.close()

    async def _unpark(self, manifest: Manifest, network: Policy | None) -> tuple[Instance, Start] | None:
        self._evict_stale()
        for instance in [each for each in self.hot_vms if each.manifest.state == manifest.state]:
            if instance.manifest == manifest and instance.alive:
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
        self._restock_in(_LONG_STEP if self._spares.has_spare(instance.image) else 0, instance)
        return instance

    async def _take_spare(self, manifest: Manifest, monitor: Monitor) -> Instance:
        while self.hot_vms and self._taken_seats + len(self.hot_vms) > self._limits.guests:
            self._evict(next(iter(self.hot_vms)))
        image = self._spares.acquire(manifest)
        try:
            return await self._spares.take(image, monitor)
        except BaseException:
            self._spares.release(image)
            raise

    def _restock_in(self, seconds: float, instance: Instance) -> None:
        def restock() -> None:
            del self._restocking[instance]
            if instance.image in self._spares.images:
                self._spares.refill(instance.image)
            with suppress(OSError):  # It only saves the next fork some time.
                self.prepare_for(instance.manifest)

        if timer := self._restocking.get(instance):
            timer.cancel()
        self._restocking[instance] = asyncio.get_running_loop().call_later(seconds, restock)

    @asynccontextmanager
    async def _seat(self, shared: _Slot | None = None) -> AsyncIterator[_Slot]:
        """A place under the cap, which is given back here only if the block fails."""
        seat = shared or _Slot()
        if not shared:
            try:
                async with asyncio.timeout(self._limits.wait_seconds):
                    await self._free_seats.acquire()
            except TimeoutError:
                waited = f"all {self._limits.guests} VMs stayed busy for {self._limits.wait_seconds:g} s"
                raise PoolFull(f"{waited}; close some sandboxes or raise max_vms") from None
            self._taken_seats += 1
        seat.guests += 1
        try:
            yield seat
        except BaseException:
            self._leave(seat)
            raise

    def _leave(self, seat: _Slot) -> None:
        seat.guests -= 1
        if not seat.guests:
            self._taken_seats -= 1
            self._free_seats.release()

    def _evict(self, instance: Instance) -> asyncio.Task[None]:
        del self.hot_vms[instance]
        return self._background.start(self._close(instance))

    def _evict_stale(self) -> None:
        for instance in [each for each in self.hot_vms if each.stale_at <= time.monotonic()]:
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
            self._spares.release(instance.image)
