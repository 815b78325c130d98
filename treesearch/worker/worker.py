"""One host's VMs, by id."""

import logging
import os
import time
import uuid
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from typing import Any

from storage.errors import StorageError
from storage.maps import Volume
from storage.store import Lease
from storage.volumes import Volumes
from treesearch.actions import Action, Observation, Run
from treesearch.errors import GuestDied
from treesearch.network import Network
from treesearch.records import HostStatus, Size, Timings
from treesearch.settings import Settings
from treesearch.worker import base, disks, upkeep
from treesearch.worker.faults import translated
from treesearch.worker.headroom import Headroom, available_memory
from treesearch.worker.hosting import open_pool, policy
from treesearch.worker.perform import perform
from treesearch.worker.shipping import Shipping
from vmm import guest
from vmm.choose import choose
from vmm.instance import Instance, Snapshot
from vmm.machine import MachineError, Shape
from vmm.manifest import Manifest
from vmm.pool import Pool
from vmm.tasks import finish, in_thread

log = logging.getLogger(__name__)


@dataclass
class Capture:
    """A stored snapshot. Its blobs are safe from collection until `Worker.release` is given its `lease`."""

    manifest: Manifest
    lease: str
    blobs: list[str]
    size: Size
    timings: Timings
    observation: Observation | None = None


class Worker(Shipping):
    pool: Pool

    def __init__(self, settings: Settings) -> None:
        """Enough for the store's upkeep. VMs need `start`."""
        super().__init__(settings)
        self._settings = settings
        self._headroom = Headroom(settings)
        self._open: dict[str, Instance] = {}
        self._resources = AsyncExitStack()

    @translated
    async def start(self) -> str:
        """Build what is missing and choose a monitor. Returns the version of the `base` template that it would make."""
        settings, cache = self._settings, guest.cache_dir()
        self._files = await in_thread(guest.boot_files, cache, log.info, settings.kernel)
        self._base_disk = await in_thread(guest.base_disk, cache, log.info)
        choice = await choose(settings.monitor, self._files, cache, settings.firecracker)
        log.info("%s", choice.reason)
        self.pool = await self._resources.enter_async_context(open_pool(settings, choice.monitor, self._volumes))
        return base.version(self._files, self._base_disk, choice.monitor.signature)

    async def stop(self) -> None:
        self._open.clear()
        await finish(self._resources.aclose())

    async def status(self) -> HostStatus:
        signature = self.pool.host.monitor.signature
        cached, fetched, uploaded = await in_thread(self._traffic)
        return HostStatus(
            monitor=signature.monitor,
            accelerator=signature.accelerator,
            max_vms=self._settings.max_vms,
            running_vms=len(self.pool.running),
            hot_vms=len(self.pool.parked),
            memory_bytes=await in_thread(upkeep.resident, [*self.pool.running, *self.pool.parked]),
            pid=os.getpid(),
            cached_bytes=cached,
            fetched_bytes=fetched,
            uploaded_bytes=uploaded,
        )

    @translated
    async def memory_in_use(self, manifest: Manifest) -> int:
        """The bytes of a snapshot's memory that the store holds data for."""
        return await in_thread(upkeep.occupied, self._volumes, manifest.memory)

    async def is_full(self) -> bool:
        return len(self.pool.running) >= self._settings.max_vms

    async def available_bytes(self) -> int:
        """The memory that the host could still give without swapping."""
        return available_memory()

    @translated
    async def base(self, packages: tuple[str, ...] = (), warm_up: str = "") -> Capture:
        """The `base` template or, given more of Debian's `packages`, a larger one like it."""
        disk = await in_thread(guest.base_disk, guest.cache_dir(), log.info, packages) if packages else self._base_disk
        cache = guest.cache_dir()
        return await self._storing(lambda lease: base.snapshot(self.pool, lease, self._files, disk, cache, warm_up))

    @translated
    async def bare(self, shape: Shape) -> Capture:
        """A guest that has mounted no disk yet."""
        return await self._storing(lambda lease: base.snapshot(self.pool, lease, self._files, shape, guest.cache_dir()))

    # Disks without their memory, for builds. Each is given as a snapshot of the `bare` guest over it.

    @translated
    async def blank_disk(self, bare: Manifest) -> Capture:
        return await self._storing(lambda lease: in_thread(disks.blank, self._volumes, lease, bare))

    @translated
    async def grow_disk(self, bare: Manifest, disk: Volume) -> Capture:
        return await self._storing(lambda lease: in_thread(disks.grown, self._volumes, lease, bare, disk))

    @translated
    async def save_disk(self, bare: Manifest, vm: str) -> Capture:
        """Leaves the VM stopped, to be closed."""
        return await self._storing(lambda lease: disks.saved(self._volumes, lease, bare, self._instance(vm)))

    @translated
    async def settle(self, vm: str) -> None:
        await base.settle(self._instance(vm))

    async def _storing(self, make: Callable[[Lease], Awaitable[Manifest]]) -> Capture:
        lease = Lease(self._store)
        try:
            return self._hold(lease, Snapshot(await make(lease), 0, 0))
        except BaseException:
            lease.release(abandon=True)
            raise

    # One action, from snapshot to snapshot

    @translated
    async def step(self, manifest: Manifest, action: Action, network: Network | None = None) -> Capture:
        self._headroom.require()
        began = time.perf_counter()
        instance, start = await self.pool.fork(manifest, policy(network))
        try:
            restored = time.perf_counter()
            observation = await self._perform(instance, action)
            ran = time.perf_counter()
            capture = await self._capture(instance)
        except BaseException:
            await finish(self.pool.retire(instance))
            raise
        self.pool.park(instance)
        capture.observation = observation
        capture.timings.restore_ms, capture.timings.run_ms = (restored - began) * 1000, (ran - restored) * 1000
        capture.timings.start = start
        return capture

    @translated
    async def warm(self, manifest: Manifest) -> None:
        """Get a fork ready for the next step, past the first command, which is the slow one."""
        instance, _ = await self.pool.fork(manifest, reuse=False)
        try:
            await perform(instance.envd, Run(run="true"))
            await instance.stop()
        except BaseException:
            await finish(self.pool.retire(instance))
            raise
        self.pool.park(instance, "warmed")

    async def expect(self, manifest: Manifest) -> None:
        """A hint that a fork near this snapshot is likely."""
        self.pool.prepare_for(manifest)

    # VMs that stay open

    @translated
    async def open(self, manifest: Manifest, network: Network | None = None, beside: str | None = None) -> str:
        """A running VM. One that is to replace another opens `beside` it, and the two count as one against the cap."""
        if not beside:
            self._headroom.require()
        instance, _ = await self.pool.fork(manifest, policy(network), beside=self._open.get(beside or ""))
        self._open[vm := uuid.uuid4().hex] = instance
        return vm

    @translated
    async def boot(self, shape: Shape, disk: Volume, network: Network | None = None) -> str:
        """A VM started afresh on a disk, whose blobs the caller keeps from collection."""
        self._headroom.require()
        instance = await self.pool.boot(shape, self._files, disk, policy(network))
        self._open[vm := uuid.uuid4().hex] = instance
        return vm

    @translated
    async def run(self, vm: str, action: Action) -> Observation:
        instance = self._instance(vm)
        observation = await self._perform(instance, action)
        await in_thread(instance.disk.check)
        return observation

    @translated
    async def call(self, vm: str, operation: str, deadline: float | None = 60, /, **arguments: Any) -> Any:
        """Any of envd's operations. The reply is the guest's word: check it before use."""
        instance = self._instance(vm)
        try:
            return await instance.envd.call(operation, deadline, **arguments)
        except Exception:
            await self._blame_disk(instance)
            raise

    @translated
    async def capture(self, vm: str, resume: bool = True) -> Capture:
        """Snapshot a VM. With `resume` it runs on, whether or not that worked. Never cancel it: the VM stands on it."""
        instance = self._instance(vm)
        try:
            return await self._capture(instance)
        finally:
            with suppress(MachineError):  # The snapshot stands, and the VM's next use will say that it is gone.
                if resume:
                    await finish(instance.resume())

    async def is_sound(self, vm: str) -> bool:
        """Whether it could still be captured. One that was given an I/O error never can."""
        with suppress(StorageError, OSError):
            if (instance := self._open.get(vm)) and instance.alive:
                await in_thread(instance.disk.check)
                return True
        return False

    @translated
    async def set_network(self, vm: str, network: Network | None) -> None:
        await self._instance(vm).set_network(policy(network))

    @translated
    async def pause(self, vm: str) -> None:
        """Stop a VM, without a snapshot, until `resume` or the end of a `capture`. Calls to it wait meanwhile."""
        await self._instance(vm).pause()

    @translated
    async def resume(self, vm: str) -> None:
        await finish(self._instance(vm).resume())

    @translated
    async def reclaim(self, vm: str) -> None:
        await self._instance(vm).reclaim()

    @translated
    async def resident_bytes(self, vm: str) -> int:
        return await self._instance(vm).resident_bytes()

    async def close(self, vm: str) -> None:
        if instance := self._open.pop(vm, None):
            await finish(self.pool.retire(instance))

    # The store

    async def release(self, lease: str, abandon: bool = False) -> None:
        """Say that a capture is now recorded or, with `abandon`, that it never will be."""
        held, state = self._leases.pop(lease)
        held.release(abandon)
        if abandon:
            await self.forget({state})

    async def forget(self, states: set[str]) -> None:
        """End any VM that is kept for a snapshot with one of these device states."""
        if hasattr(self, "pool"):
            await self.pool.forget(states)

    @translated
    async def collect(self, roots: list[Manifest], candidates: set[str], dry_run: bool = False) -> tuple[int, set[str]]:
        """Free what `roots` do not need of `candidates`. One at a time, and with roots that are current at the call."""
        with self._store.collecting():
            return await in_thread(upkeep.sweep, self._volumes, roots, candidates, dry_run)

    @translated
    async def digests(self) -> set[str]:
        return await in_thread(self._store.digests)

    @translated
    async def require(self, present: Manifest, target: Manifest, own: list[str]) -> None:
        await in_thread(upkeep.require, self._volumes, present, target, own)

    @translated
    async def check(self, manifests: dict[str, Manifest]) -> tuple[int, int, dict[str, list[str]]]:
        # With a map cache of its own, which cannot hide a damaged map.
        return await in_thread(upkeep.check, Volumes(self._store), manifests)

    def _instance(self, vm: str) -> Instance:
        if vm not in self._open:
            raise GuestDied("the VM has been closed")
        return self._open[vm]

    async def _perform(self, instance: Instance, action: Action) -> Observation:
        try:
            return await perform(instance.envd, action)
        except Exception:
            await self._blame_disk(instance)
            raise

    async def _blame_disk(self, instance: Instance) -> None:
        """If the disk failed the guest, that is the real cause of whatever went wrong next."""
        if instance in self.pool.running:
            await in_thread(instance.disk.check)

    async def _capture(self, instance: Instance) -> Capture:
        began, lease = time.perf_counter(), Lease(self._store)
        try:
            snapshot = await instance.capture(lease)
        except BaseException:
            lease.release(abandon=True)
            raise
        capture = self._hold(lease, snapshot)
        capture.timings.capture_ms = (time.perf_counter() - began) * 1000
        return capture

    def _hold(self, lease: Lease, snapshot: Snapshot) -> Capture:
        self._leases[name := uuid.uuid4().hex] = lease, snapshot.manifest.state
        size = Size(memory=snapshot.memory_bytes, disk=snapshot.disk_bytes, stored=lease.new_bytes)
        return Capture(snapshot.manifest, name, list(lease.digests), size, Timings())
