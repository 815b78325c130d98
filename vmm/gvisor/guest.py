"""A gVisor container as a `Guest`."""

import math
import shutil
import time
import uuid
from contextlib import AsyncExitStack, ExitStack

from envd.client import EnvdClient
from storage.concurrency import BackgroundTasks, in_thread, uncancellable
from storage.maps import Volume
from storage.sectors import file_deltas
from storage.stalls import GRACE, Span, Stalls
from storage.store import BlobPin
from vmm.bootimage import Progress
from vmm.compatibility import GVISOR, Compatibility
from vmm.gvisor import checkpoints, clock, first_boot, half_open, oom, spec
from vmm.gvisor.container import Container
from vmm.gvisor.images import ImageFiles
from vmm.gvisor.runsc import DEBIAN_VERSION, Runsc
from vmm.machine import MachineConfig
from vmm.manifest import Manifest, memory_size
from vmm.network.networked_guest import NetworkedGuest
from vmm.network.policy import Policy
from vmm.runtime import CLOCK_TOLERANCE, CapturedState, HostResources, no_disk

_PARENT, _CHILD = "parent", "child"
"""In the bundle: the checkpoint that the guest last was, and the one that is being stored."""
_SANDBOX_BYTES = 48 << 20
"""What gVisor's kernel is taken to cost besides its guest's memory."""
_MAX_THREADS = 16384
"""Each of a guest's processes is one or more of the host's."""


class GvisorGuest(NetworkedGuest):
    manifest: Manifest
    scratch_is_memory = True
    stale_at = math.inf
    """Its clocks run on while it is stopped, as they do in a checkpoint unless that is `clock_stopped`."""

    def __init__(self, host: HostResources, runsc: Runsc, images: ImageFiles, machine_config: MachineConfig) -> None:
        self.machine_config = machine_config
        self._host, self._runsc, self._images = host, runsc, images
        self._folder = host.folder / uuid.uuid4().hex
        self.container = container = Container(self._folder)
        self.envd = EnvdClient(container.connect, container.explain)
        self._last = checkpoints.Checkpoint()
        self._started = self._paused = self._stops_clock = False
        self._pauses, self._pause = Stalls(), ExitStack()
        self._background = BackgroundTasks()
        self._resources = AsyncExitStack()

    @property
    def alive(self) -> bool:
        return self.container.alive

    # Running

    async def prepare(self, disk: Volume) -> None:
        """Start a sandbox that waits for a checkpoint on that root image."""
        self._make_folder()
        await self._images.link_root(disk, self._folder)
        await self._create()
        self.set_idle(True)

    async def boot(self, disk: Volume, network: Policy | None, progress: Progress) -> None:
        """The root image that it makes is stored by the first capture."""
        config, image = self.machine_config, self._folder / spec.ROOT_IMAGE
        self._make_folder()
        await in_thread(first_boot.make_root_image, self._host.volumes, disk, config, image, progress)
        await first_boot.boot(self._runsc, config, image, self._folder / _PARENT)
        self.manifest = Manifest(
            machine_config=config,
            compatibility=Compatibility.of_gvisor(self._runsc.version),
            state="",
            memory=Volume(memory_size(config, GVISOR)),
            disk=Volume(config.disk_mib << 20),
            boot=uuid.uuid4().hex,
            balloon=False,
        )
        await self._create()
        await self.set_network(network)
        await self.resume()

    async def preload(self, manifest: Manifest) -> None:
        self._last = await self._images.link_checkpoint(manifest, self._folder / _PARENT)
        self.manifest, self._stops_clock = manifest, manifest.clock_stopped

    async def restore(self, manifest: Manifest) -> None:
        await self.preload(manifest)
        await self.resume()

    async def pause(self) -> None:
        self.envd.suspend()
        self._background.cancel()
        if not self._paused:
            self._pause.enter_context(self._pauses.during(GRACE))
            await uncancellable(self._set_paused(True))

    stop = pause

    async def resume(self) -> None:
        if not self._started:
            await self.container.restore(_PARENT, self._last.table.size)
            self._started = True
        elif self._paused:
            await uncancellable(self._set_paused(False))
        self.set_idle(False)
        self._pause.close()
        self.envd.handshake()
        self._background.cancel()
        self._background.start(self.container.follow_stops())
        self._background.start(oom.limit_memory(self.container, self.envd, self.machine_config.memory_mib << 20))

    def stop_clock_in_snapshots(self) -> None:
        self._stops_clock = True

    def set_idle(self, idle: bool) -> None:
        self.container.set_idle(idle)

    async def reclaim(self) -> None:
        """gVisor gives memory back as the guest frees it."""

    async def close(self) -> None:
        await uncancellable(self._resources.aclose())

    # Capturing

    async def capture(self, pin: BlobPin, may_be_last: bool = False) -> CapturedState:
        if self._runsc.version == DEBIAN_VERSION and not self._paused:
            await half_open.require_none(self.envd)
        return await uncancellable(self._capture(pin))

    async def capture_disk(self, pin: BlobPin) -> Volume:
        raise no_disk("Building on a node")

    # Whether the host has failed it. Its files are all on this host before it starts, so no disk can.

    @property
    def stopped_seconds(self) -> float:
        return self.container.process.stalls.ongoing

    def stalls(self, since: float, through_loop: bool) -> list[Span]:
        own = self.container.process.stalls.since(since) + self._pauses.since(since)
        return own + self._outside_stalls(self._host.loop_stalls, since, through_loop)

    def disk_stalls(self, since: float) -> list[Span]:
        return []

    def check(self) -> None:
        pass

    # What it takes of the host

    @property
    def hot_bytes(self) -> float:
        return _SANDBOX_BYTES + self._last.table.size

    def resident_bytes(self) -> int:
        return self.container.resident_bytes()

    def scratch_bytes(self, with_backlog: bool) -> int:
        """Its files are in its memory, so this is what it has gained beyond all that its processes may have."""
        gained = self.container.memory_bytes() - self._last.table.size
        return max(0, gained - (self.machine_config.memory_mib << 20))

    def image_bytes(self) -> int:
        return 0

    def unsaved_memory_bytes(self) -> int:
        """A checkpoint is written whole, and then what is new in it once more."""
        used = self.container.memory_bytes()
        return used + max(0, used - self._last.table.size) - self.scratch_bytes(with_backlog=False)

    def _make_folder(self) -> None:
        (self._folder / _PARENT).mkdir(parents=True)
        self._resources.push_async_callback(in_thread, lambda: shutil.rmtree(self._folder))

    async def _create(self) -> None:
        config, cgroup = self.machine_config, self._host.cgroup.child()
        self._resources.push_async_callback(in_thread, cgroup.remove)
        await in_thread(cgroup.make_with, config.vcpus, memory_size(config, GVISOR) >> 20, _MAX_THREADS)
        await self._build_network(self._host.gateway, self._resources, veth=True)
        self._resources.push_async_callback(self.container.kill)
        self._resources.callback(self.envd.close)
        self._resources.push_async_callback(self._background.drain, cancel=True)
        await self.container.create(self._runsc, config, cgroup, self._network.far_end if self._network else None)

    async def _set_paused(self, paused: bool) -> None:
        await (self.container.pause() if paused else self.container.resume())
        self._paused = paused

    async def _capture(self, pin: BlobPin) -> CapturedState:
        parent, child, first = self._folder / _PARENT, self._folder / _CHILD, not self.manifest.state
        await self.pause()  # Or it would run on after the checkpoint, and be its node no longer.
        if self._stops_clock:
            self.stale_at = time.monotonic() + CLOCK_TOLERANCE
        self._host.volumes.store.space.require(used := self.container.memory_bytes(), used)
        try:
            began = time.time_ns()
            await self.container.checkpoint(_CHILD)
            if self._stops_clock:
                await in_thread(clock.stop, child, began, time.time_ns())
            captured, last = await in_thread(self._store, pin)
        except BaseException:
            await in_thread(shutil.rmtree, child, True)
            raise
        await in_thread(shutil.rmtree, parent)
        child.rename(parent)
        self.manifest, self._last = captured.manifest, last
        self._images.checkpoints.add(self.manifest.state, list(parent.iterdir()), last)
        if first:
            self._images.roots.add(self.manifest.disk, [self._folder / spec.ROOT_IMAGE], None)
        return captured

    def _store(self, pin: BlobPin) -> tuple[CapturedState, checkpoints.Checkpoint]:
        volumes, parent, folder = self._host.volumes, self.manifest, self._folder
        disk, disk_bytes = parent.disk, 0
        if not parent.state:
            disk, disk_bytes = volumes.write(pin, disk, file_deltas(folder / spec.ROOT_IMAGE))
        stored = checkpoints.store(volumes, pin, folder / _CHILD, parent.memory, folder / _PARENT, self._last)
        pin.sync()
        changed = {
            "state": stored.state,
            "memory": stored.memory,
            "disk": disk,
            "clock_stopped": self._stops_clock,
            "cumulative_dirty_bytes": parent.cumulative_dirty_bytes + stored.changed_bytes,
        }
        return CapturedState(parent.model_copy(update=changed), stored.changed_bytes, disk_bytes), stored.checkpoint
