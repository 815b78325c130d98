"""A virtual machine as a `Guest`, with all that it needs: a monitor, an image, a disk and a connection to envd."""

import asyncio
import logging
import math
import shutil
import time
import uuid
from contextlib import AsyncExitStack, ExitStack, suppress
from dataclasses import replace

from envd.client import EnvdClient
from storage.concurrency import BackgroundTasks, in_thread, uncancellable
from storage.disk.client import Disk
from storage.errors import StorageError
from storage.maps import Volume
from storage.sharing import Copied
from storage.space import allocated
from storage.stalls import GRACE, Span, Stalls
from storage.store import BlobPin
from vmm.machine import PAGE, BootFiles, LaunchConfig, Machine, MachineConfig, MachineError, Monitor
from vmm.manifest import Manifest
from vmm.memory.image import MemoryImage
from vmm.memory.reclaim import Reclaimer
from vmm.memory.rereads import MAX_PRIVATE_BYTES
from vmm.memory.zeroing import zeroes_freed_pages
from vmm.network.networked_guest import NetworkedGuest
from vmm.network.policy import Policy
from vmm.placement import VmPlacement
from vmm.runtime import CLOCK_TOLERANCE, NOT_WORTH_KEEPING, CapturedState, HostResources

log = logging.getLogger(__name__)

_MONITOR_BYTES = 48 << 20
"""What a stopped monitor is taken to cost besides its guest's private pages."""
_BOOT_TIMEOUT = 300


class Instance(NetworkedGuest):
    disk: Disk
    envd: EnvdClient
    manifest: Manifest
    scratch_is_memory = False

    def __init__(self, host: HostResources, image: MemoryImage, monitor: Monitor | None = None) -> None:
        self.monitor = monitor or host.monitor
        self.placement = VmPlacement(self.monitor, image)
        self.stale_at = math.inf
        self._host = host
        self._unloaded_state: bytes | None = None
        self._captured_state: bytes | None = None
        """That of `manifest`, if the guest has not run since it was captured."""
        self._background = BackgroundTasks()
        self._moving: asyncio.Task[None] | None = None
        self._resources = AsyncExitStack()
        self._pauses, self._pause = Stalls(), ExitStack()

    @property
    def machine(self) -> Machine:
        return self.placement.machine

    @property
    def image(self) -> MemoryImage:
        return self.placement.image

    @property
    def machine_config(self) -> MachineConfig:
        return self.image.machine_config

    @property
    def alive(self) -> bool:
        return self.machine.alive and self.disk.alive

    @property
    def hot_bytes(self) -> float:
        if (private := self.placement.private_bytes) > MAX_PRIVATE_BYTES:
            return NOT_WORTH_KEEPING
        return _MONITOR_BYTES + 2 * private  # The service holds a copy of them.

    def resident_bytes(self) -> int:
        return self.machine.resident_bytes()

    def scratch_bytes(self, with_backlog: bool) -> int:
        return self.disk.scratch_bytes(with_backlog)

    def image_bytes(self) -> int:
        return allocated(self.image.descriptor)

    def unsaved_memory_bytes(self) -> int:
        return len(self.machine.written_pages()) * PAGE

    @property
    def stopped_seconds(self) -> float:
        return self.machine.stalls.ongoing

    def set_idle(self, idle: bool) -> None:
        self.machine.set_idle(idle)

    def check(self) -> None:
        self.disk.check()

    def disk_stalls(self, since: float) -> list[Span]:
        return self.disk.stalls(since)

    def stalls(self, since: float, through_loop: bool) -> list[Span]:
        parts = *self.placement.stalls, self.disk.server_stops, self._pauses
        spans = [span for part in parts for span in part.since(since)]
        return spans + self._outside_stalls(self._host.loop_stalls, since, through_loop)

    async def prepare(self) -> None:
        """Start a monitor that waits for `restore`."""
        self._attach(await self.monitor.prepare(await self._launch_config()))

    async def boot(self, files: BootFiles, disk: Volume, network: Policy | None = None) -> None:
        launch, monitor = await self._launch_config(), self.monitor
        await self.set_network(network)
        await in_thread(self.disk.attach, disk)
        memory = Volume(launch.machine_config.memory_mib << 20)
        self.manifest = Manifest(
            machine_config=launch.machine_config,
            compatibility=monitor.compatibility,
            state="",
            memory=memory,
            disk=disk,
            boot=uuid.uuid4().hex,
            balloon=monitor.gives_balloon,
        )
        zeroing = zeroes_freed_pages(launch.machine_config.memory_mib)
        self._attach(await monitor.boot(replace(launch, zero_freed_pages=zeroing), files))
        self.machine.set_idle(False)
        self.envd.handshake(_BOOT_TIMEOUT)

    async def preload(self, manifest: Manifest) -> None:
        def read() -> bytes:
            self.disk.attach(manifest.disk)
            return self._host.volumes.store.read(manifest.state)

        self._unloaded_state = await in_thread(read)
        await self.image.ready()
        self.manifest = manifest

    async def restore(self, manifest: Manifest) -> None:
        await self.preload(manifest)
        await self.resume()

    async def stop(self) -> bytes:
        await self._suspend()
        if not self.monitor.pause_stops_clock:
            self.stale_at = time.monotonic() + CLOCK_TOLERANCE
        return await self.machine.capture()

    async def capture(self, pin: BlobPin, may_be_last: bool = False) -> CapturedState:
        state = await self.stop()
        captured = await in_thread(self._store, pin, state, MAX_PRIVATE_BYTES if may_be_last else math.inf)
        self._captured_state = state
        return captured

    async def capture_disk(self, pin: BlobPin) -> Volume:
        def store() -> Volume:
            self.disk.check()
            disk, _ = self._host.volumes.write(pin, self.manifest.disk, self.disk.changes())
            pin.sync()
            return disk

        await self.stop()
        return await in_thread(store)

    async def pause(self) -> None:
        await self._suspend()
        await self.machine.pause()

    def stop_clock_in_snapshots(self) -> None:
        """A VM's always is."""

    async def reclaim(self) -> None:
        if self.manifest.has_balloon:
            await self._reclaimer.reclaim()

    async def resume(self) -> None:
        await self._moved()
        captured, self._captured_state = self._captured_state, None
        if captured and self.placement.should_move() and self._has_room_for_an_image():
            self._moving = self._background.start(self._resume_on_fresh_image(captured))
            return
        state, self._unloaded_state = self._unloaded_state, None
        await (self.machine.resume() if state is None else self.machine.restore(state))
        self._on_resumed()

    async def close(self) -> None:
        try:
            await uncancellable(self._resources.aclose())
        finally:
            self.placement.release()

    async def _launch_config(self) -> LaunchConfig:
        folder, machine_config = self._host.folder / uuid.uuid4().hex, self.image.machine_config
        cgroup = self._host.cgroup.child()

        def make() -> None:
            folder.mkdir()
            self._resources.push_async_callback(in_thread, lambda: shutil.rmtree(folder))
            transport = self._host.monitor.disk_transport
            self.disk = self._host.disks.open(machine_config.disk_mib << 20, folder / "upper", transport)
            self._resources.push_async_callback(in_thread, self.disk.close)
            self._resources.push_async_callback(in_thread, cgroup.remove)
            cgroup.make(machine_config, emulated=self.monitor.compatibility.accelerator != "kvm")

        await in_thread(make)
        await self._build_network(self._host.gateway, self._resources)
        network, tun = (self._network.namespace, self._network.far_end) if self._network else (None, None)
        launch = LaunchConfig(machine_config, folder, self.image.path, self.disk.endpoint, network, cgroup.admit, tun)
        self.placement.launch = launch
        return launch

    def _has_room_for_an_image(self) -> bool:
        return self._host.volumes.store.space.room() >= self.manifest.memory.size

    async def _resume_on_fresh_image(self, state: bytes) -> None:
        """Or on the old one. Calls wait meanwhile, as during a capture, and envd cannot tell the two apart."""
        old = self.machine
        try:
            await self.placement.move(self.manifest, state, self.disk)
        except Exception as error:  # Whatever the cause, the guest must not stay stopped.
            if self.machine is not old:  # It has moved, and runs.
                raise
            log.info("A guest stays on its memory image for now: %s", str(error) or "a fresh one is not ready")
            with suppress(MachineError, StorageError):  # Its calls will say that it is gone.
                await in_thread(self.disk.attach, self.manifest.disk)  # The new monitor may have run for a moment.
                await self.machine.resume()
        finally:
            self._on_resumed()

    async def _moved(self) -> None:
        if self._moving and not self._moving.done():
            await asyncio.wait([self._moving])

    def _on_resumed(self) -> None:
        self.machine.set_idle(False)
        self._pause.close()
        self.envd.handshake()

    async def _suspend(self) -> None:
        await self._moved()
        self.envd.suspend()
        if not self.monitor.pause_stops_clock:
            self._pause.enter_context(self._pauses.during(GRACE))

    def _attach(self, machine: Machine) -> None:
        self.placement.attach(machine)
        self.envd = EnvdClient(self.placement.connect, self.placement.with_console)
        self._reclaimer = Reclaimer(machine, self.envd, self.machine_config.memory_mib)
        self._resources.push_async_callback(self.placement.kill)
        self._resources.push_async_callback(self._background.drain, cancel=True)
        self._resources.push_async_callback(self._reclaimer.close)
        self._resources.callback(self.envd.close)

    def _store(self, pin: BlobPin, state: bytes, last_above: float) -> CapturedState:
        volumes, parent = self._host.volumes, self.manifest
        disk, disk_bytes = volumes.write(pin, parent.disk, self.disk.changes())
        private = self.placement.private.successor(self.machine, last_above)
        deltas = private.read(self.machine, self.placement.private, self.image.descriptor)
        memory, memory_bytes = volumes.write(pin, parent.memory, deltas, Copied(parent.disk, self.disk.take_reads))
        changed = {
            "state": pin.put([state]),
            "memory": memory,
            "disk": disk,
            "cumulative_dirty_bytes": parent.cumulative_dirty_bytes + memory_bytes,
            "compatibility": self.monitor.compatibility.after(parent.compatibility),
        }
        pin.sync()
        if disk_bytes:
            self.disk.attach(disk)
        self.manifest = parent.model_copy(update=changed)
        self.placement.private = private
        return CapturedState(self.manifest, memory_bytes, disk_bytes)
