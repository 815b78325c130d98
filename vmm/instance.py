"""One guest with all that it needs: a monitor, an image, a disk and a connection to envd."""

import math
import shutil
import time
import uuid
from contextlib import AbstractContextManager, AsyncExitStack, ExitStack, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from envd.client import EnvdClient
from storage.concurrency import in_thread, uncancellable
from storage.disk.client import Disk, DiskServer
from storage.maps import Volume
from storage.stalls import GRACE, Span, Stalls
from storage.store import BlobPin
from storage.volumes import Volumes
from vmm.confinement.cgroups import Cgroup
from vmm.machine import PAGE, BootFiles, LaunchConfig, Machine, Monitor
from vmm.manifest import Manifest
from vmm.memory.delta import PrivatePages
from vmm.memory.image import MemoryImage
from vmm.memory.reclaim import Reclaimer
from vmm.network.policy import NetworkOff, Policy
from vmm.process import with_console

if TYPE_CHECKING:
    from vmm.network.gateway import Gateway, GuestNetwork

_BOOT_TIMEOUT = 300
_CLOCK_TOLERANCE = 0.25
"""Seconds by which a stopped guest's clock may be ahead of its snapshot's, if it is to stand in for that."""


@dataclass(frozen=True)
class HostResources:
    """What every instance on one host shares."""

    monitor: Monitor
    """The one that boots new guests."""
    volumes: Volumes
    disks: DiskServer
    folder: Path
    gateway: "Gateway | None" = None
    cgroup: Cgroup = field(default_factory=lambda: Cgroup({}))
    loop_stalls: Stalls = field(default_factory=Stalls)
    """When the server's event loop stood still."""


@dataclass(frozen=True)
class CapturedState:
    manifest: Manifest
    memory_bytes: int
    disk_bytes: int


class Instance:
    """Started, then restored (unless it was booted), then captured and resumed any number of times, then closed."""

    machine: Machine
    disk: Disk
    envd: EnvdClient
    manifest: Manifest
    """The snapshot that it last was, and that its next capture is a delta over."""

    def __init__(self, host: HostResources, image: MemoryImage, monitor: Monitor | None = None) -> None:
        self.image, self.monitor = image, monitor or host.monitor
        self.stale_at = math.inf
        """The monotonic time from which a stopped guest differs from its snapshot, because its clock has run on."""
        self._host = host
        self._unloaded_state: bytes | None = None
        self._private = PrivatePages()
        self._network: GuestNetwork | None = None
        self._resources = AsyncExitStack()
        self._pauses, self._pause = Stalls(), ExitStack()

    @property
    def alive(self) -> bool:
        return self.machine.alive and self.disk.alive

    @property
    def private_bytes(self) -> int:
        """As of the last capture."""
        return len(self._private.numbers) * PAGE

    def stalls(self, since: float, through_loop: bool) -> list[Span]:
        """Those known without asking the disk server. The event loop's count for work that passes `through_loop`."""
        spans = [
            span for part in (self.machine.stalls, self.disk.server_stops, self._pauses) for span in part.since(since)
        ]
        if self._network and self._network.is_open:
            spans += self._network.stalls(since)
            through_loop = True  # Its name server runs there.
        return spans + (self._host.loop_stalls.since(since) if through_loop else [])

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
        self._attach(await monitor.boot(launch, files))
        self.machine.set_idle(False)
        self.envd.handshake(_BOOT_TIMEOUT)

    async def preload(self, manifest: Manifest) -> None:
        """Do all of a restore but its last step, which starts the guest's clock. That is left to `resume`."""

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
        self._suspend()
        if not self.monitor.pause_stops_clock:
            self.stale_at = time.monotonic() + _CLOCK_TOLERANCE
        return await self.machine.capture()

    async def capture(self, pin: BlobPin, last_above: float = math.inf) -> CapturedState:
        """Stop the guest and store it durably. If that fails, the next capture still holds every change.

        With more than `last_above` private bytes, it keeps no copy of them, and so cannot be captured again.
        """
        return await in_thread(self._store, pin, await self.stop(), last_above)

    async def pause(self) -> None:
        """Stop the guest until `resume`, and store nothing."""
        self._suspend()
        await self.machine.pause()

    async def reclaim(self) -> None:
        """Have a running guest give back the memory that it has freed or left cold, if it has a balloon."""
        if self.manifest.has_balloon:
            await self._reclaimer.reclaim()

    async def resume(self) -> None:
        state, self._unloaded_state = self._unloaded_state, None
        await (self.machine.resume() if state is None else self.machine.restore(state))
        self.machine.set_idle(False)
        self._pause.close()
        self.envd.handshake()

    async def set_network(self, policy: Policy | None) -> None:
        """In force on return. None closes everything."""
        if self._network:
            await self._network.enforce(policy)
        elif policy:
            raise NetworkOff

    async def set_fork_network(self, policy: Policy | None) -> None:
        """For a fork that is about to start, which lost nothing if the network failed while it waited."""
        await self.set_network(policy)
        if self._network:
            self._network.forget_outages()

    def relying_on_network(self) -> AbstractContextManager[None]:
        """For a command, whose failure is not its own if the server's side of its network failed."""
        return self._network.relied_on() if self._network else nullcontext()

    async def close(self) -> None:
        await uncancellable(self._resources.aclose())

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
        if self._host.gateway:
            self._network = self._host.gateway.new_network()
            self._resources.push_async_callback(self._network.close)
            await self._network.build()
        network, tun = (self._network.namespace, self._network.tun) if self._network else (None, None)
        return LaunchConfig(machine_config, folder, self.image.path, self.disk.endpoint, network, cgroup.admit, tun)

    def _suspend(self) -> None:
        self.envd.suspend()
        if not self.monitor.pause_stops_clock:
            self._pause.enter_context(self._pauses.during(GRACE))

    def _attach(self, machine: Machine) -> None:
        self.machine = machine
        self.envd = EnvdClient(machine.connect, lambda message: with_console(message, machine.console()))
        self._reclaimer = Reclaimer(machine, self.envd, self.image.machine_config.memory_mib)
        self._resources.push_async_callback(machine.kill)
        self._resources.push_async_callback(self._reclaimer.close)
        self._resources.callback(self.envd.close)

    def _store(self, pin: BlobPin, state: bytes, last_above: float) -> CapturedState:
        volumes, parent = self._host.volumes, self.manifest
        disk, disk_bytes = volumes.write(pin, parent.disk, self.disk.changes())
        private = self._private.successor(self.machine, last_above)
        deltas = private.read(self.machine, self._private, self.image.descriptor)
        memory, memory_bytes = volumes.write(pin, parent.memory, deltas)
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
        self._private = private
        return CapturedState(self.manifest, memory_bytes, disk_bytes)
