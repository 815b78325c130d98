"""One host's VMs, by id."""

import logging
import math
import os
import socket
import time
import uuid
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import AsyncExitStack, nullcontext, suppress
from typing import Any

from storage.concurrency import in_thread, uncancellable
from storage.errors import StorageError
from storage.maps import Volume
from storage.remote.sources import BlobSource
from storage.store import BlobPin
from treesearch.errors import GuestDied, InvalidRequest
from treesearch.guest.execute import execute
from treesearch.models.actions import Action, Observation
from treesearch.models.network import Network
from treesearch.models.records import HostRecord, HostStatus, Size, Timings
from treesearch.settings import Settings
from treesearch.worker import admission, base_template, disks, gc
from treesearch.worker.bootstrap import choose_monitor, open_network, open_pool, policy
from treesearch.worker.error_mapping import translated
from treesearch.worker.host_store import HostStore
from treesearch.worker.protocol import Capture
from vmm import bootimage
from vmm.instance import CapturedState, Instance
from vmm.machine import MachineConfig, MachineError
from vmm.manifest import Manifest
from vmm.pool import MOST_PRIVATE_BYTES, Pool
from vmm.probe.choice import StoredSnapshots

log = logging.getLogger(__name__)

_RESULTS = "output", "receive"
"""The operations that bring back what a program did: from a process, and from a code cell or a port."""


class HostVms(HostStore):
    pool: Pool

    def __init__(self, settings: Settings, first: Sequence[BlobSource] = (), last: Sequence[BlobSource] = ()) -> None:
        """Enough for the store's upkeep. VMs need `start`."""
        super().__init__(settings, first, last)
        self._settings = settings
        self._headroom = admission.Admission(settings)
        self._open: dict[str, Instance] = {}
        self._resources = AsyncExitStack()

    @translated
    async def start(self, present: str | None = None, stored: Callable[[], StoredSnapshots] = StoredSnapshots) -> str:
        """Build what is missing and choose a monitor. Returns the version of the `base` template that it would make.

        Of several hosts, one that would make the `present` version is preferred.
        Each asks what is `stored` as it starts, and keeps to a monitor that can restore that.
        """
        settings, cache = self._settings, bootimage.cache_dir()
        async with AsyncExitStack() as stack:
            gateway = await stack.enter_async_context(open_network(settings))  # First, since it fails quickly.
            self._files = await in_thread(bootimage.boot_files, cache, log.info, settings.kernel)
            self._base_disk = await in_thread(bootimage.base_disk, cache, log.info)
            crashed = (run := settings.data_dir / "run").exists()
            try:
                choice = await choose_monitor(settings, self._volumes, stored(), log.info)
            finally:
                if crashed:  # A trial clears it away, but if this start fails the next must still see that.
                    run.mkdir(0o700, exist_ok=True)
            log.info("%s", choice.reason)
            if choice.warning:
                log.warning("%s", choice.warning)
            self.pool = await stack.enter_async_context(open_pool(settings, choice.monitor, self._volumes, gateway))
            self._resources.push_async_exit(stack.pop_all())
        if missing := [*await in_thread(choice.monitor.missing_protections), *self.pool.host.cgroup.missing]:
            log.info("Monitors run without these protections: %s. `treesearch doctor` says why.", ", ".join(missing))
        return base_template.version(self._files, self._base_disk, choice.monitor.compatibility)

    async def stop(self) -> None:
        self._open.clear()
        await uncancellable(self._resources.aclose())

    @property
    def max_vms(self) -> int:
        return self._settings.max_vms

    async def status(self) -> HostStatus:
        compatibility, running, hot_vms = (
            self.pool.host.monitor.compatibility,
            list(self.pool.running),
            list(self.pool.hot_vms),
        )

        def measure() -> dict[str, Any]:
            memory = {"memory_bytes": gc.resident(running + hot_vms)}
            return memory | self._traffic() | admission.gauges(self._settings.data_dir)

        return HostStatus(
            monitor=compatibility.monitor,
            accelerator=compatibility.accelerator,
            max_vms=self.max_vms,
            running_vms=len(running),
            hot_vms=len(hot_vms),
            allocated_vcpus=sum(each.image.machine_config.vcpus for each in running),
            allocated_bytes=sum(each.image.machine_config.memory_mib for each in running) << 20,
            pid=os.getpid(),
            **await in_thread(measure),
        )

    async def hosts(self, sandboxes: Collection[str] = ()) -> list[HostRecord]:
        """`sandboxes` are the open VMs to count as such."""
        status, name = await self.status(), socket.gethostname()
        return [HostRecord(id="local", name=name, state="ready", sandboxes=len(sandboxes), status=status)]

    async def drain(self, host: str, draining: bool) -> None:
        raise InvalidRequest("only a cluster's hosts can be drained; this server was started without --ray")

    def is_leaving(self, vm: str) -> bool:
        """Whether its host is being drained, or is gone."""
        return False

    async def crowded(self, vms: list[str]) -> list[str]:
        """Those whose host is short of VMs or of memory."""
        full = len(self.pool.running) >= self.max_vms
        return vms if full or admission.available_memory() < self._settings.spare_memory_mib << 20 else []

    @translated
    async def base(self, packages: tuple[str, ...] = (), warm_up: str = "") -> Capture:
        """The `base` template or, given more of Debian's `packages`, a larger one like it."""
        disk = (
            await in_thread(bootimage.base_disk, bootimage.cache_dir(), log.info, packages)
            if packages
            else self._base_disk
        )
        cache = bootimage.cache_dir()
        return await self._storing(
            lambda lease: base_template.snapshot(self.pool, lease, self._files, disk, cache, warm_up)
        )

    @translated
    async def bare(self, machine_config: MachineConfig) -> Capture:
        """A guest that has mounted no disk yet."""
        return await self._storing(
            lambda lease: base_template.snapshot(self.pool, lease, self._files, machine_config, bootimage.cache_dir())
        )

    # Disks without their memory, for builds. Each is given as a snapshot of the `bare` guest over it.

    @translated
    async def new_disk(self, bare: Manifest, contents: Volume | None = None) -> Capture:
        if contents is None:
            return await self._storing(lambda lease: in_thread(disks.blank, self._volumes, lease, bare))
        return await self._storing(lambda lease: in_thread(disks.grown, self._volumes, lease, bare, contents))

    @translated
    async def capture_disk(self, vm: str, bare: Manifest) -> Capture:
        """Leaves the VM stopped, to be closed."""
        return await self._storing(lambda lease: disks.saved(self._volumes, lease, bare, self._instance(vm)))

    @translated
    async def settle(self, vm: str) -> None:
        await base_template.settle(self._instance(vm))

    async def _storing(self, make: Callable[[BlobPin], Awaitable[Manifest]]) -> Capture:
        lease = BlobPin(self._store)
        try:
            return self._hold(lease, CapturedState(await make(lease), 0, 0))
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
            capture = await self._capture(instance, MOST_PRIVATE_BYTES)
        except BaseException:
            await uncancellable(self.pool.terminate(instance))
            raise
        self.pool.keep_hot(instance)
        capture.observation = observation
        capture.timings.restore_ms, capture.timings.run_ms = (restored - began) * 1000, (ran - restored) * 1000
        capture.timings.start = start
        return capture

    @translated
    async def warm(self, manifest: Manifest) -> None:
        """Get a fork ready for the next step, past the first command, which is the slow one."""
        if not self.pool.host.monitor.pause_stops_clock:
            return await self.pool.preload(manifest)
        instance, _ = await self.pool.fork(manifest, reuse=False)
        try:
            await base_template.exercise(instance)
            await instance.stop()
        except BaseException:
            await uncancellable(self.pool.terminate(instance))
            raise
        self.pool.keep_hot(instance, "warmed")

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
    async def boot(self, machine_config: MachineConfig, disk: Volume, network: Network | None = None) -> str:
        """A VM started afresh on a disk, whose blobs the caller keeps from collection."""
        self._headroom.require()
        instance = await self.pool.boot(machine_config, self._files, disk, policy(network))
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
            with instance.relying_on_network() if operation in _RESULTS else nullcontext():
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
                    await uncancellable(instance.resume())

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
        await uncancellable(self._instance(vm).resume())

    @translated
    async def reclaim(self, vm: str) -> None:
        await self._instance(vm).reclaim()

    @translated
    async def resident_bytes(self, vm: str) -> int:
        return await self._instance(vm).resident_bytes()

    async def close(self, vm: str) -> None:
        if instance := self._open.pop(vm, None):
            await uncancellable(self.pool.terminate(instance))

    async def forget(self, states: set[str]) -> None:
        if hasattr(self, "pool"):
            await self.pool.evict_hot(states)

    def _instance(self, vm: str) -> Instance:
        if vm not in self._open:
            raise GuestDied("the VM has been closed")
        return self._open[vm]

    async def _perform(self, instance: Instance, action: Action) -> Observation:
        try:
            with instance.relying_on_network():
                return await execute(instance.envd, action, lambda: in_thread(instance.disk.waited))
        except Exception:
            await self._blame_disk(instance)
            raise

    async def _blame_disk(self, instance: Instance) -> None:
        """If the disk failed the guest, that is the real cause of whatever went wrong next."""
        if instance in self.pool.running:
            await in_thread(instance.disk.check)

    async def _capture(self, instance: Instance, last_above: float = math.inf) -> Capture:
        began, lease = time.perf_counter(), BlobPin(self._store)
        try:
            snapshot = await instance.capture(lease, last_above)
        except BaseException:
            lease.release(abandon=True)
            raise
        capture = self._hold(lease, snapshot)
        capture.timings.capture_ms = (time.perf_counter() - began) * 1000
        return capture

    def _hold(self, lease: BlobPin, snapshot: CapturedState) -> Capture:
        self._leases[name := uuid.uuid4().hex] = lease, snapshot.manifest.state
        size = Size(memory=snapshot.memory_bytes, disk=snapshot.disk_bytes, stored=lease.new_bytes)
        return Capture(snapshot.manifest, name, list(lease.digests), size, Timings())
