"""The `VmManager` of one host, on a pool of guests."""

import logging
import os
import shutil
import socket
import time
import uuid
from collections.abc import AsyncIterator, Callable, Collection, Iterable
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext, suppress
from functools import partial
from typing import Any

from storage.concurrency import alongside, in_thread, uncancellable
from storage.errors import StorageError
from storage.maps import Volume
from storage.store import BlobPin
from treesearch.errors import BudgetSpent, GuestDied
from treesearch.guest.execute import execute
from treesearch.models.actions import Action, Observation, starts_agent
from treesearch.models.network import Network
from treesearch.models.records import HostRecord, HostStatus, Size, Timings
from treesearch.settings import Settings
from treesearch.worker import admission, base_template, disks, stall_watch
from treesearch.worker.bootstrap import GVISOR_ADVICE, choose_monitor, open_network, open_pool, policy
from treesearch.worker.error_mapping import ServerFull, translated
from treesearch.worker.features import Feature, require_features
from treesearch.worker.host_store import HostStore
from treesearch.worker.protocol import Allowance, Capture
from treesearch.worker.scratch import ScratchWatch
from treesearch.worker.warm_ups import WarmUps
from vmm import bootimage
from vmm.compatibility import VM
from vmm.machine import MachineConfig, MachineError
from vmm.manifest import Manifest
from vmm.monitors.installed import CannotRestore
from vmm.pool import Pool
from vmm.probe.choice import StoredSnapshots
from vmm.runtime import Guest, files_of

log = logging.getLogger(__name__)

_RESULTS = "output", "receive"
"""The operations that bring back what a program did: from a process, and from a code cell or a port."""


@translated
class HostVms:
    pool: Pool
    """There once `start` has returned."""

    def __init__(self, settings: Settings, blobs: HostStore) -> None:
        self._settings, self.blobs, self.max_vms = settings, blobs, settings.max_vms
        self._admission = admission.Admission(settings, self.make_room)
        self.instances: dict[str, Guest] = {}
        self._resources = AsyncExitStack()

    @property
    def capacity(self) -> int:
        return self.max_vms

    @property
    def is_failing(self) -> bool:
        return hasattr(self, "_scratch") and self._scratch.background.is_failing

    async def start(self, present: str | None = None, stored: Callable[[], StoredSnapshots] = StoredSnapshots) -> str:
        settings, cache, volumes = self._settings, bootimage.cache_dir(), self.blobs.volumes
        async with AsyncExitStack() as stack:
            gateway = await stack.enter_async_context(open_network(settings))  # First, since it fails quickly.
            self._files = await in_thread(bootimage.boot_files, cache, log.info, settings.kernel)
            self._base_disk = await in_thread(bootimage.base_disk, cache, log.info)
            crashed = (run := settings.data_dir / "run").exists()
            try:
                choice = await choose_monitor(settings, volumes, stored(), log.info)
            finally:
                if crashed:  # A trial clears it away, but if this start fails the next must still see that.
                    run.mkdir(0o700, exist_ok=True)
            log.info("%s", choice.reason)
            if not present and choice.candidate.accelerator != "kvm" and settings.runtime == VM:
                log.info("%s", GVISOR_ADVICE)
            if choice.warning:
                log.warning("%s", choice.warning)
            self.pool = await stack.enter_async_context(open_pool(settings, choice.monitor, volumes, gateway))
            await stack.enter_async_context(alongside(stall_watch.beat(self.pool.host.loop_stalls)))
            self._scratch, self._warm_ups = ScratchWatch(self.pool), WarmUps(self.pool)
            self._scratch.background.supervise(self.blobs.compressor.run)
            stack.push_async_callback(self._scratch.background.drain, cancel=True)
            self._resources.push_async_exit(stack.pop_all())
        if missing := [*await in_thread(choice.monitor.missing_protections), *self.pool.host.cgroup.missing]:
            log.info("Monitors run without these protections: %s. `treesearch doctor` says why.", ", ".join(missing))
        return base_template.version(self._files, self._base_disk, choice.monitor.compatibility)

    async def stop(self) -> None:
        self.instances.clear()
        await uncancellable(self._resources.aclose())

    async def status(self) -> HostStatus:
        running, hot = list(self.pool.running), list(self.pool.hot_vms)
        compatibility = self.pool.host.monitor.compatibility
        measured: dict[str, Any] = await in_thread(admission.gauges, self._settings.data_dir, running + hot)
        return HostStatus(
            monitor=compatibility.monitor,
            accelerator=compatibility.accelerator,
            max_vms=self.max_vms,
            running_vms=len(running),
            hot_vms=len(hot),
            allocated_vcpus=sum(each.machine_config.vcpus for each in running),
            allocated_bytes=sum(each.machine_config.memory_mib for each in running) << 20,
            image_bytes=self.pool.image_bytes(),
            pid=os.getpid(),
            **measured | await in_thread(self.blobs.traffic),
        )

    async def hosts(self, sandboxes: Collection[str] = ()) -> list[HostRecord]:
        status, name = await self.status(), socket.gethostname()
        return [HostRecord(id="local", name=name, state="ready", sandboxes=len(sandboxes), status=status)]

    def is_leaving(self, vm: str) -> bool:
        return False

    async def crowded(self, vms: list[str]) -> list[str]:
        full = len(self.pool.running) >= self.max_vms
        return vms if full or admission.available_memory() < self._settings.spare_memory_mib << 20 else []

    async def make_room(self) -> None:
        await self._scratch.make_room()

    def require_features(self, runtime: str, features: Iterable[Feature]) -> None:
        require_features(runtime, features)

    async def can_restore(self, manifest: Manifest) -> bool:
        with suppress(CannotRestore):
            await self.pool.runtimes[manifest.runtime].accept(manifest)
            return True
        return False

    # Templates and builds

    async def base(self, packages: tuple[str, ...] = (), warm_up: str = "") -> Capture:
        disk = self._base_disk
        if packages:
            await self._admission.require()
            disk = await in_thread(bootimage.base_disk, bootimage.cache_dir(), log.info, packages)
        with self.blobs.writing(bounded=bool(packages)) as pin:
            return self._hold(pin, await base_template.snapshot(self.pool, pin, self._files, disk, warm_up))

    async def bare(self, machine_config: MachineConfig) -> Capture:
        await self._admission.require()
        with self.blobs.writing() as pin:
            return self._hold(pin, await base_template.snapshot(self.pool, pin, self._files, machine_config))

    async def new_disk(self, bare: Manifest, contents: Volume | None = None) -> Capture:
        with self.blobs.writing() as pin:
            disk = await in_thread(disks.new, self.blobs.volumes, pin, bare.disk, contents)
            return self._hold(pin, bare.model_copy(update={"disk": disk}))

    async def capture_disk(self, vm: str, bare: Manifest) -> Capture:
        async with self._scratch.capturing(instance := self._instance(vm)):
            with self.blobs.writing() as pin:
                disk = await instance.capture_disk(pin)
                return self._hold(pin, bare.model_copy(update={"disk": disk}))

    async def settle(self, vm: str) -> None:
        with self._scratch[instance := self._instance(vm)].interruptible():
            await base_template.settle(instance)

    # From snapshot to snapshot

    async def step(
        self,
        manifest: Manifest,
        action: Action,
        network: Network | None = None,
        allowance: Allowance | None = None,
        scope: str | None = None,
    ) -> Capture:
        await self._admission.require()
        began = time.perf_counter()
        await self._warm_ups.wait_for_one(manifest)
        instance, start = await self.pool.fork(manifest, policy(network))
        try:
            restored = time.perf_counter()
            self._scratch.add(instance, allowance)
            observation = await self._perform(instance, action)
            ran = time.perf_counter()
            async with self._scratch.capturing(instance):
                capture = await self._capture(instance, scope, may_be_last=True)
        except BaseException:
            await uncancellable(self.pool.terminate(instance))
            raise
        finally:
            self._scratch.remove(instance)
        self.pool.keep_hot(instance)
        capture.observation = observation
        capture.timings.restore_ms, capture.timings.run_ms = (restored - began) * 1000, (ran - restored) * 1000
        capture.timings.start = start
        return capture

    async def warm(self, manifest: Manifest, up_to: int | None = None, has_network: bool = False) -> None:
        if up_to is None or self._warm_ups.count(manifest) < up_to:
            with self._warm_ups.under_way(manifest):
                await self._admission.require()
                # A fork's first command is its slow one.
                await self.pool.warm(manifest, None if has_network else base_template.exercise)

    async def expect(self, manifest: Manifest) -> None:
        self.pool.prepare_for(manifest)

    # Open VMs

    async def open(self, manifest: Manifest, network: Network | None = None, beside: str | None = None) -> str:
        if not beside:
            await self._admission.require()
        instance, _ = await self.pool.fork(manifest, policy(network), beside=self.instances.get(beside or ""))
        return self._register(instance)

    async def boot(
        self,
        manifest: Manifest,
        machine_config: MachineConfig,
        network: Network | None = None,
        runtime: str | None = None,
    ) -> str:
        disk, runtime = files_of(manifest, "Starting a guest anew from a node's files"), runtime or manifest.runtime
        await self._admission.require()
        instance = await self.pool.boot(machine_config, self._files, disk, policy(network), runtime)
        return self._register(instance)

    async def run(self, vm: str, action: Action) -> Observation:
        instance = self._instance(vm)
        observation = await self._perform(instance, action)
        await in_thread(instance.check)
        return observation

    async def call(self, vm: str, operation: str, deadline: float | None = 60, /, **arguments: Any) -> Any:
        async with self._talking_to(instance := self._instance(vm), for_result=operation in _RESULTS):
            return await instance.envd.call(operation, deadline, **arguments)

    async def capture(self, vm: str, resume: bool = True, scope: str | None = None) -> Capture:
        await self.make_room()
        async with self._scratch.capturing(instance := self._instance(vm)) as watched:
            try:
                return await self._capture(instance, scope, bounded=resume)  # The room that is kept is for pauses.
            finally:
                with suppress(MachineError):  # The snapshot stands, and the VM's next use will say that it is gone.
                    if resume:
                        await uncancellable(watched.resume())

    async def is_sound(self, vm: str) -> bool:
        with suppress(StorageError, OSError):
            if (instance := self.instances.get(vm)) and instance.alive:
                await in_thread(instance.check)
                return True
        return False

    async def check_stalls(self, vm: str, timeout: float) -> None:
        await stall_watch.blame(self._instance(vm), time.monotonic() - timeout, timeout)

    async def allow(self, vm: str, allowance: Allowance | None) -> None:
        if instance := self.instances.get(vm):
            with suppress(MachineError):  # Its next use will say that it is gone.
                await uncancellable(self._scratch.allow(instance, allowance))

    async def set_network(self, vm: str, network: Network | None) -> None:
        await self._instance(vm).set_network(policy(network))

    async def pause(self, vm: str) -> None:
        async with self._scratch[instance := self._instance(vm)].lock:
            await instance.pause()

    async def resume(self, vm: str) -> None:
        async with (watched := self._scratch[self._instance(vm)]).lock:
            await uncancellable(watched.resume())

    async def reclaim(self, vm: str) -> None:
        with suppress(BudgetSpent, ServerFull), self._scratch[instance := self._instance(vm)].interruptible():
            await instance.reclaim()

    async def close(self, vm: str) -> None:
        if instance := self.instances.pop(vm, None):
            self._scratch.remove(instance)
            await uncancellable(self.pool.terminate(instance))

    async def forget(self, states: set[str]) -> None:
        if hasattr(self, "pool"):  # A prune works without `start`.
            await self.pool.evict_hot(states)

    async def free_images(self, near: Manifest, everything: bool = False) -> None:
        if hasattr(self, "pool"):
            return await self.pool.free_images(near, everything)
        for left in (self._settings.data_dir / "run").glob("*"):  # By a crash. The folder stays, as the sign of one.
            await in_thread(partial(shutil.rmtree, left, ignore_errors=True))

    def _register(self, instance: Guest) -> str:
        self._scratch.add(instance, is_open=True)
        self.instances[vm := uuid.uuid4().hex] = instance
        return vm

    def _instance(self, vm: str) -> Guest:
        if vm not in self.instances:
            raise GuestDied("the VM has been closed")
        return self.instances[vm]

    @asynccontextmanager
    async def _talking_to(self, instance: Guest, for_result: bool = True) -> AsyncIterator[None]:
        """If the host's network or disk failed the guest, that is the real cause of what the guest reports."""
        try:
            with (
                self._scratch[instance].interruptible(),
                instance.relying_on_network() if for_result else nullcontext(),
            ):
                yield
        except Exception:
            if instance in self.pool.running:
                await in_thread(instance.check)
            raise

    async def _perform(self, instance: Guest, action: Action) -> Observation:
        if starts_agent(action):  # Or its client would time out in a node that has waited.
            instance.stop_clock_in_snapshots()
        async with self._talking_to(instance):
            work = execute(instance.envd, action, partial(stall_watch.blame, instance))
            return await stall_watch.watching(instance, work)

    async def _capture(
        self, instance: Guest, scope: str | None, may_be_last: bool = False, bounded: bool = True
    ) -> Capture:
        began = time.perf_counter()
        with self.blobs.writing(bounded, scope) as pin:
            state = await instance.capture(pin, may_be_last)
        capture = self._hold(pin, state.manifest, state.memory_bytes, state.disk_bytes)
        capture.timings.capture_ms = (time.perf_counter() - began) * 1000
        return capture

    def _hold(self, pin: BlobPin, manifest: Manifest, memory_bytes: int = 0, disk_bytes: int = 0) -> Capture:
        name = self.blobs.hold(pin, on_abandon=partial(self.forget, {manifest.state}))
        size = Size(memory=memory_bytes, disk=disk_bytes, stored=pin.new_bytes)
        return Capture(manifest, name, list(pin.digests), size, Timings())
