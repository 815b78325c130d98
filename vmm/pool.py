"""Every guest on one host: a cap on how many there are, and the stopped ones that are kept to be used again."""

import asyncio
import math
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Literal

from storage.concurrency import BackgroundTasks, uncancellable
from storage.errors import StorageError
from storage.maps import Volume
from vmm.compatibility import VM
from vmm.fan_out import REMEMBERED_SECONDS, FanOut
from vmm.machine import BootFiles, MachineConfig, MachineError, MachineGone, MachineStalled
from vmm.manifest import Manifest
from vmm.network.policy import Policy
from vmm.runtime import Guest, HostResources, Runtime

Start = Literal["hot", "warmed", "cold"]

_LONG_STEP, _AFTER_REPLY = 0.5, 0.005
_QUIET = 0.05
"""Seconds without a fork after which the caller is taken to be thinking."""


class PoolFull(MachineError):
    """No guest ended in time to make room for another."""


@dataclass(frozen=True)
class Limits:
    guests: int
    wait_seconds: float
    hot_bytes: int


@dataclass
class _Slot:
    """One unit of the cap. A guest that opens beside another shares its slot, if no other is free."""

    guests: int = 0


class Pool:
    def __init__(self, host: HostResources, limits: Limits, runtimes: Mapping[str, Runtime]) -> None:
        self.host, self.runtimes = host, runtimes
        self.running: dict[Guest, _Slot] = {}
        self.hot_vms: dict[Guest, Start] = {}
        """Stopped guests, oldest first. One that has not run since its capture is its node."""
        self._limits = limits
        self._background = BackgroundTasks()
        self._free_slots = asyncio.Semaphore(limits.guests)
        self._taken_slots = 0
        self._ending: set[asyncio.Task[None]] = set()
        self._refill_timers: dict[Guest, asyncio.TimerHandle] = {}
        self._fan_out = FanOut()
        self._widening: asyncio.Task[None] | None = None
        self._spare_timers: dict[Runtime, asyncio.TimerHandle] = {}
        """These end the processes that wait for a wide expand, if none comes."""

    async def fork(
        self, manifest: Manifest, network: Policy | None = None, beside: Guest | None = None, reuse: bool = True
    ) -> tuple[Guest, Start]:
        """A running guest in the manifest's state. One `beside` another never waits for a slot."""
        self._stop_widening()
        await self._runtime(manifest).accept(manifest)
        async with self._slot(self.running[beside] if beside and self._free_slots.locked() else None) as slot:
            guest, start = await self._start(manifest, network, reuse)
            self.running[guest] = slot
        return guest, start

    async def warm(self, manifest: Manifest, exercise: Callable[[Guest], Awaitable[None]] | None) -> None:
        """Keep a fork for later. It is given any `exercise` first, unless a guest that has run would go stale."""
        if (runtime := self._runtime(manifest)).can_keep_stopped and exercise and not manifest.clock_stopped:
            guest, _ = await self.fork(manifest, reuse=False)
            try:
                await exercise(guest)
                await guest.stop()
            except BaseException:
                await uncancellable(self.terminate(guest))
                raise
        else:
            await runtime.accept(manifest)
            async with self._slot() as slot:
                async with _closing_on_error(await self._take(manifest)) as guest:
                    await guest.preload(manifest)
                self.running[guest] = slot
            self._refill_in(0, guest)
        self.keep_hot(guest, "warmed")

    async def boot(
        self,
        machine_config: MachineConfig,
        files: BootFiles,
        disk: Volume,
        network: Policy | None = None,
        runtime: str = VM,
    ) -> Guest:
        async with self._slot() as slot:
            await self._make_room()
            guest = await self.runtimes[runtime].boot(machine_config, files, disk, network)
            self.running[guest] = slot
        return guest

    def keep_hot(self, guest: Guest, start: Start = "hot") -> None:
        """Keep a stopped guest for the next fork of its manifest, if it is worth its memory."""
        self._release(self.running.pop(guest))
        self.hot_vms[guest] = start
        guest.set_idle(True)
        if guest in self._refill_timers:
            self._refill_in(_AFTER_REPLY, guest)
        if not self.running or len(self.running) < len(os.sched_getaffinity(0)) - 1:
            self._stop_widening()
            self._widening = self._background.start(self._widen(guest.manifest))
        if guest.hot_bytes > self._limits.hot_bytes:
            self._evict(guest)
        elif guest.stale_at < math.inf:
            asyncio.get_running_loop().call_later(guest.stale_at - time.monotonic(), self._evict_stale)
        while sum(hot.hot_bytes for hot in self.hot_vms) > self._limits.hot_bytes:
            self._evict(next(iter(self.hot_vms)))

    def terminate(self, guest: Guest) -> asyncio.Task[None]:
        """End a running guest. The caller need not wait."""
        self._release(self.running.pop(guest))
        return self._end(guest)

    async def evict_hot(self, states: set[str]) -> None:
        """End the hot guests whose manifests have one of these states."""
        await asyncio.gather(*(self._evict(each) for each in list(self.hot_vms) if each.manifest.state in states))

    async def free_images(self, near: Manifest | None, everything: bool) -> None:
        for runtime in self.runtimes.values():
            await runtime.free(near, everything)

    def image_bytes(self) -> int:
        return sum(runtime.image_bytes() for runtime in self.runtimes.values())

    async def drop_idle(self) -> None:
        """End the hot guests, and remove the images that no running guest needs."""
        self._stop_widening()
        await asyncio.shield(asyncio.gather(*map(self._evict, list(self.hot_vms))))
        await self.free_images(None, everything=True)

    def prepare_for(self, manifest: Manifest) -> None:
        for guest in self._runtime(manifest).prepare_for(manifest, self.hot_vms):
            self._evict(guest)

    async def close(self) -> None:
        self._stop_widening()
        for timer in self._refill_timers.values():
            timer.cancel()
        for guest in list(self.running):
            self.terminate(guest)
        for guest in list(self.hot_vms):
            self._evict(guest)
        await self._background.drain()
        for timer in self._spare_timers.values():
            timer.cancel()
        for runtime in self.runtimes.values():
            await runtime.close()

    def _runtime(self, manifest: Manifest) -> Runtime:
        return self.runtimes[manifest.runtime]

    async def _start(self, manifest: Manifest, network: Policy | None, reuse: bool) -> tuple[Guest, Start]:
        """A process may have been lost while it was idle. Its guest has been given no work, so another can stand in."""
        for _ in range(2):
            with suppress(MachineGone, MachineStalled):
                hot = await self._resume_hot(manifest, network) if reuse else None
                return hot or (await self._restore(manifest, network), "cold")
        return await self._restore(manifest, network), "cold"

    async def _resume_hot(self, manifest: Manifest, network: Policy | None) -> tuple[Guest, Start] | None:
        self._evict_stale()
        for guest in [each for each in self.hot_vms if each.manifest.state == manifest.state]:
            if guest.manifest == manifest:
                start = self.hot_vms.pop(guest)
                async with _closing_on_error(guest):
                    await guest.set_fork_network(network)
                    await guest.resume()
                return guest, start
        return None

    async def _restore(self, manifest: Manifest, network: Policy | None) -> Guest:
        async with _closing_on_error(await self._take(manifest)) as guest:
            await guest.set_fork_network(network)
            await guest.restore(manifest)
        # Starting a process slows the guest beside it, so while a spare is left, that waits for a quiet moment.
        self._refill_in(_LONG_STEP if self._runtime(manifest).has_spare(guest) else 0, guest)
        return guest

    async def _take(self, manifest: Manifest) -> Guest:
        self._fan_out.note(manifest.state)
        await self._make_room()
        return await self._runtime(manifest).take(manifest)

    async def _widen(self, near: Manifest) -> None:
        """While the host has nothing better to do, start a process for each fork of the next wide expand."""
        await asyncio.sleep(_QUIET)
        runtime, wanted = self._runtime(near), min(self._fan_out.widest, self._limits.guests)
        if timer := self._spare_timers.get(runtime):
            timer.cancel()
        try:
            with suppress(MachineError, StorageError, OSError):  # It only saves later forks some time.
                while starting := runtime.add_spare(near, wanted):
                    await asyncio.shield(starting)
                    self.prepare_for(near)  # A single fork needs an image too.
        finally:
            self._spare_timers[runtime] = asyncio.get_running_loop().call_later(
                REMEMBERED_SECONDS, runtime.add_spare, near, 0
            )

    def _stop_widening(self) -> None:
        if self._widening:
            self._widening.cancel()

    async def _make_room(self) -> None:
        """The cap also counts the guests that are hot, and those whose processes have yet to exit."""
        while self._taken_slots + len(self.hot_vms) + len(self._ending) > self._limits.guests:
            if self._taken_slots + len(self.hot_vms) > self._limits.guests:
                self._evict(next(iter(self.hot_vms)))
            else:
                await asyncio.wait(self._ending, return_when=asyncio.FIRST_COMPLETED)

    def _refill_in(self, seconds: float, guest: Guest) -> None:
        def refill() -> None:
            del self._refill_timers[guest]
            self._runtime(guest.manifest).refill(guest)
            with suppress(OSError):  # It only saves the next fork some time.
                self.prepare_for(guest.manifest)

        if timer := self._refill_timers.get(guest):
            timer.cancel()
        self._refill_timers[guest] = asyncio.get_running_loop().call_later(seconds, refill)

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

    def _evict(self, guest: Guest) -> asyncio.Task[None]:
        del self.hot_vms[guest]
        return self._end(guest)

    def _end(self, guest: Guest) -> asyncio.Task[None]:
        self._ending.add(task := self._background.start(guest.close()))
        task.add_done_callback(self._ending.remove)
        return task

    def _evict_stale(self) -> None:
        for guest in [each for each in self.hot_vms if each.stale_at <= time.monotonic() or not each.alive]:
            self._evict(guest)


@asynccontextmanager
async def _closing_on_error(guest: Guest) -> AsyncIterator[Guest]:
    try:
        yield guest
    except BaseException:
        await guest.close()
        raise
