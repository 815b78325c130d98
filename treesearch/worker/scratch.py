"""Stopping a guest whose writes outgrow its allowance or the host, before any other guest is short."""

import asyncio
import copy
import math
import shutil
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field

from storage.concurrency import BackgroundTasks, Interruptible, in_thread
from storage.errors import StorageError
from storage.space import HEADROOM, MODEST
from treesearch.errors import BudgetSpent, TreesearchError
from treesearch.worker.admission import available_memory
from treesearch.worker.error_mapping import ServerFull
from treesearch.worker.protocol import Allowance
from vmm.machine import MachineError
from vmm.pool import Pool
from vmm.runtime import Guest

OVERSHOOT = 64 << 20
"""Work in flight may overshoot a budget. A guest that writes this much more than is left counts as a runaway."""
_MIN_MEMORY = 1 << 30
"""A guest can write about this much between two looks."""
_TICK_SECONDS = 0.1
_RECOUNT_SECONDS = 5
"""How often the changed memory of a guest that writes nothing is counted, which takes a walk of its page tables."""


@dataclass(eq=False)
class WatchedVm:
    instance: Guest
    allowance: Allowance | None = None
    is_open: bool = False
    """It outlives a failed call, so it must be paused. A step's VM ends with its error."""
    stopped: TreesearchError | None = None
    scratch: int = 0
    memory: int = 0
    """The most that a capture would store of it."""
    counted_at: float = -math.inf
    """When `memory` was last counted."""
    taken: int = 0
    """Its scratch and its image. On a tmpfs an image grows by every page that its guests touch."""
    accepted: int = 0
    """What it had taken when it was last within its bounds."""
    reserved: int = 0
    """The room that is kept for its capture. There is none for a guest that has outgrown the disk."""
    capturing: bool = False
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Held while it is paused, resumed or captured."""
    _calls: Interruptible = field(default_factory=Interruptible)

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """For a call to the guest. If the guest is stopped, the call is cancelled, and raises the cause."""
        if self.stopped:
            raise copy.copy(self.stopped)
        with self._calls.under(self):
            yield

    async def stop(self, cause: TreesearchError) -> None:
        async with self.lock:
            self.stopped = cause
            self._calls.interrupt([self], cause)
            if self.is_open:
                with suppress(MachineError):
                    await self.instance.pause()

    async def resume(self) -> None:
        """The caller holds `lock`."""
        if not self.stopped:
            await self.instance.resume()

    def past(self, overshoot: int) -> BudgetSpent | None:
        if not self.allowance or self.scratch <= max(0, self.allowance.bytes) + overshoot:
            return None
        return BudgetSpent(
            f"the guest was stopped after writing {self.scratch >> 20} MiB to its disk, which is past "
            f"{self.allowance.name}; raise that or prune, or roll a sandbox back"
        )

    def out_of_memory(self) -> ServerFull | None:
        """For a guest whose files are in the host's memory, where no write fails as it does on a full disk."""
        if not (self.scratch and self.instance.scratch_is_memory):
            return None
        config = self.instance.machine_config
        if self.instance.resident_bytes() > (config.memory_mib + config.disk_mib) << 20:
            cause = f"its files have outgrown its disk of {config.disk_mib} MiB"
        elif (left := available_memory()) < _MIN_MEMORY:
            cause = f"the server has only {left >> 20} MiB of memory left"
        else:
            return None
        return ServerFull(f"the guest was stopped because {cause}; its runtime keeps files in memory, so write less")


class ScratchWatch:
    def __init__(self, pool: Pool) -> None:
        self._pool, self._space = pool, pool.host.volumes.store.space
        self._vms: dict[Guest, WatchedVm] = {}
        self.background = BackgroundTasks()
        self.background.supervise(self._watch, pause=1)

    def __getitem__(self, instance: Guest) -> WatchedVm:
        return self._vms.get(instance) or WatchedVm(instance)

    def add(self, instance: Guest, allowance: Allowance | None = None, is_open: bool = False) -> None:
        image = instance.image_bytes()
        self._vms[instance] = WatchedVm(instance, allowance, is_open, taken=image, accepted=image)

    def remove(self, instance: Guest) -> None:
        self._vms.pop(instance, None)
        self._count_unsaved()

    @asynccontextmanager
    async def capturing(self, instance: Guest) -> AsyncIterator[WatchedVm]:
        """The room that was kept for its capture is its to use."""
        async with (vm := self[instance]).lock:
            vm.capturing = True
            self._count_unsaved()
            try:
                yield vm
            finally:
                vm.capturing = False

    async def allow(self, instance: Guest, allowance: Allowance | None) -> None:
        (vm := self[instance]).allowance = allowance
        if vm.stopped:
            causes = await self._review()
            async with vm.lock:
                vm.stopped = causes.get(vm)
                await vm.resume()

    async def make_room(self) -> None:
        """For new work, if the disk is under its floor. A pause may take it there, until it has freed its scratch."""
        if self._missing(0):
            for vm in [vm for vm in self._vms.values() if vm.capturing]:
                async with vm.lock:
                    pass
            await self._drop_caches(0)

    async def _drop_caches(self, needed: int) -> None:
        if self._missing(needed):
            await self._pool.drop_idle()
        if missing := self._missing(needed):
            await in_thread(self._space.shrink_cache, missing + HEADROOM)

    def _missing(self, needed: int) -> int:
        return max(0, self._space.floor + needed - shutil.disk_usage(self._pool.host.folder).free)

    async def _watch(self) -> None:
        while True:
            began = time.monotonic()
            runaways = await self._runaways() if self._vms else {}
            if not all(vm.past(OVERSHOOT) for vm in runaways):  # The disk is short, and caches give way before guests.
                await self._drop_caches(sum(vm.scratch + vm.memory for vm in self._vms.values()))
                runaways = await self._runaways()
            for vm, cause in runaways.items():
                self.background.start(vm.stop(cause))
            await asyncio.sleep(min(max(_TICK_SECONDS, 4 * (time.monotonic() - began)), 5 * _TICK_SECONDS))

    async def _runaways(self) -> dict[WatchedVm, TreesearchError]:
        """Those that are out of bounds and go on writing. One that only holds what it had is left alone."""
        return {
            vm: cause
            for vm, cause in (await self._review()).items()
            if not vm.stopped and vm.taken - vm.accepted > (0 if vm.past(OVERSHOOT) else MODEST)
        }

    async def _review(self) -> dict[WatchedVm, TreesearchError]:
        """The guests that are out of bounds. Room for captures goes to the smallest first."""
        vms = [vm for vm in self._vms.values() if not vm.capturing]
        free = await in_thread(self._measure, vms)
        room, causes = free - self._space.floor, dict[WatchedVm, TreesearchError]()
        for vm in sorted(vms, key=lambda vm: vm.scratch + vm.memory):
            room -= vm.scratch + vm.memory
            vm.reserved = vm.scratch + vm.memory if room >= 0 else 0
            if room < 0:
                causes[vm] = vm.past(0) or ServerFull(
                    f"the server's disk is full, or nearly: with {free >> 20} MiB free, the guest was stopped after "
                    f"writing {vm.scratch >> 20} MiB to its disk; prune some nodes or make room, or roll a sandbox back"
                )
            elif spent := vm.past(OVERSHOOT):
                causes[vm] = spent
            elif full := vm.out_of_memory():
                causes[vm] = full
            vm.accepted = min(vm.accepted, vm.taken) if vm in causes else vm.taken
        self._count_unsaved()
        return causes

    def _measure(self, vms: list[WatchedVm]) -> int:
        """Returns the free bytes. Blocks."""
        free = shutil.disk_usage(self._pool.host.folder).free
        most = sum(vm.scratch + (vm.instance.machine_config.memory_mib << 20) for vm in vms)
        for vm in vms:
            with suppress(MachineError, StorageError, OSError, ValueError):  # It may have ended meanwhile.
                vm.scratch = vm.instance.scratch_bytes(with_backlog=free < MODEST)
                before, vm.taken = vm.taken, vm.scratch + vm.instance.image_bytes()
                if free >= self._space.floor + most:  # There is room even if every page has changed.
                    vm.memory, vm.counted_at = 0, -math.inf
                elif vm.taken != before or time.monotonic() > vm.counted_at + _RECOUNT_SECONDS:
                    vm.memory, vm.counted_at = vm.instance.unsaved_memory_bytes(), time.monotonic()
        return free

    def _count_unsaved(self) -> None:
        self._space.unsaved = sum(vm.reserved for vm in self._vms.values() if not vm.capturing)
