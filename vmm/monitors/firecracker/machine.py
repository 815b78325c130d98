"""Firecracker, the production monitor. docs/monitors.md gives the reasons behind the recipe."""

import asyncio
import json
import os
import socket
import time
from collections import deque
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np

from envd.protocol import VSOCK_PORT
from storage.concurrency import uncancellable
from vmm import versions, x86
from vmm.compatibility import Compatibility
from vmm.confinement import firecracker_jail, userns
from vmm.confinement.firecracker_jail import DISK, IMAGE
from vmm.confinement.netns import TAP, join
from vmm.machine import GUEST_MAC, BootFiles, LaunchConfig, Machine, MachineConfig, MachineError, PageNumbers
from vmm.memory.pagemap import Region, private_mappings, short_of_mappings
from vmm.monitors.firecracker import api, first_boot, kvmclock, vsock
from vmm.monitors.process_machine import ProcessMachine
from vmm.process import tethered, version_of

# Snapshots record names, so these are the same for all machines, each in its own folder and network namespace.
_API, _VSOCK, _STATE, _DIFF = "api", "vsock", "state", "diff"
_NO_DUMP = "Cannot perform open on the memory backing file: Is a directory (os error 21)"
_BALLOON_STALL, _BALLOON_SECONDS = 50, 25.0


class Firecracker:
    disk_transport: Literal["fuse", "ublk"] = "fuse"
    pause_stops_clock = False
    can_take_over = False

    def __init__(self, binary: Path, for_stored_nodes: bool = False) -> None:
        """A release that is refused may still be the only one that reads what it once captured."""
        self.binary, self._for_stored_nodes = binary.absolute(), for_stored_nodes
        self._jailer = firecracker_jail.jailer_for(self.binary)

    @cached_property
    def version(self) -> str:
        """Blocks, the first time."""
        return version_of(self.binary)

    @cached_property
    def compatibility(self) -> Compatibility:
        return Compatibility.of_host("firecracker", self.version, "kvm")

    @cached_property
    def gives_balloon(self) -> bool:
        return versions.numbers(self.version) >= versions.FIRST_WITH_SAFE_BALLOON

    def missing_protections(self) -> dict[str, str]:
        return {} if self._jailer else dict.fromkeys(("user", "files"), firecracker_jail.FIX)

    async def boot(self, launch: LaunchConfig, files: BootFiles) -> Machine:
        await asyncio.to_thread(self._require_bootable, launch.machine_config, files.kernel)
        if launch.zero_freed_pages and not await asyncio.to_thread(self._can_zero_freed_pages, files.kernel):
            launch = replace(launch, zero_freed_pages=False)
        machine = await self.prepare(launch)
        await machine.boot(files, self.gives_balloon)
        return machine

    async def prepare(self, launch: LaunchConfig) -> "FirecrackerMachine":
        if (defect := versions.defect(await asyncio.to_thread(lambda: self.version))) and not self._for_stored_nodes:
            raise MachineError(defect)
        machine = FirecrackerMachine(launch, versions.numbers(self.version))
        try:
            await machine.start(self.binary, self._jailer)
        except MachineError as error:
            if obstacle := await asyncio.to_thread(userns.obstacle):
                raise MachineError(f"Firecracker needs root or a user namespace, but {obstacle}") from error
            raise
        return machine

    def _can_zero_freed_pages(self, kernel: Path) -> bool:
        """Deflating a balloon frees its pages, and zeroing those would take them from the host again."""
        return not self.gives_balloon and versions.of_kernel(kernel) >= first_boot.OLDEST_KERNEL_TO_ZERO

    def _require_bootable(self, machine_config: MachineConfig, kernel: Path) -> None:
        release = versions.numbers(self.version)
        if release >= versions.FIRST_WITH_THREE_REGIONS and machine_config.memory_mib > versions.MAX_MEMORY_MIB:
            raise MachineError(f"on Firecracker {self.version}, memory_mib is at most {versions.MAX_MEMORY_MIB}")
        if release < versions.FIRST_FOR_NEW_KERNELS and versions.of_kernel(kernel) >= versions.NEW_KERNEL:
            corrupts = f"Firecracker {self.version} corrupts what a guest kernel of 6.17 or later sends over vsock"
            raise MachineError(f"{corrupts}: use Firecracker 1.14 or later, or an older kernel")


class FirecrackerMachine(ProcessMachine):
    name = "Firecracker"

    def __init__(self, launch: LaunchConfig, release: tuple[int, ...]) -> None:
        super().__init__(launch)
        self._release = release
        self._kernel_arguments = x86.kernel_arguments("firecracker", "kvm", launch.zero_freed_pages)
        self._may_need_diff = release > versions.LAST_TO_SAVE_STATE_FIRST
        self._started_from: Literal["kernel", "snapshot"] | None = None

    async def start(self, binary: Path, jailer: Path | None) -> None:
        launch, options = self._launch, ["--api-sock", _API, "--level", "Warning"]
        if not isinstance(disk := launch.disk, Path):
            raise TypeError("Firecracker takes its disk as a file")
        self._jailed, inherited = bool(jailer), list[int]()

        def jailed(held: ExitStack) -> list[str]:
            assert jailer
            self._open_folder(firecracker_jail.build(launch, binary))
            self._state, self._diff = self._jail_file(_STATE), self._jail_file(_DIFF)
            return [*firecracker_jail.command(launch, jailer, binary, held), *options]

        def unjailed(held: ExitStack) -> list[str]:
            self._open_folder(launch.folder)
            self._state, self._diff = self._memory_file(_STATE), self._memory_file(_DIFF)
            inherited.extend([self._state, self._diff])
            targets = disk.absolute(), launch.image.absolute(), *(Path(f"/proc/self/fd/{each}") for each in inherited)
            for name, target in zip((DISK, IMAGE, _STATE, _DIFF), targets, strict=True):
                (launch.folder / name).symlink_to(target)
            command = tethered([str(binary), *options])
            if launch.network is not None:
                return [*join(launch.network, held), *command]
            # It makes its own tap, which leads nowhere. New credentials would undo the tether, so they come first.
            return ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else []), *command]

        async with self._killing_on_error():
            await self._spawn(jailed if jailer else unjailed, inherited)
            async with self._talking("start"):
                # It neither takes a listening socket nor says when it has made one.
                while (stream := self._dial(_API)) is None:
                    await asyncio.sleep(0.002)
                stream.close()

    async def boot(self, files: BootFiles, balloon: bool) -> None:
        vcpus, mib = self._launch.machine_config.vcpus, self._launch.machine_config.memory_mib
        async with self._killing_on_error(), self._talking("boot the guest"):
            await self._request(
                "PUT /machine-config", vcpu_count=vcpus, mem_size_mib=mib, track_dirty_pages=self._may_need_diff
            )
            await self._request(
                "PUT /boot-source",
                kernel_image_path=await self._readable_path("kernel", files.kernel),
                initrd_path=await self._readable_path("initramfs", files.initramfs),
                boot_args=self._kernel_arguments,
            )
            await self._request(
                "PUT /drives/disk", drive_id="disk", path_on_host=DISK, is_root_device=False, is_read_only=False
            )
            await self._request("PUT /network-interfaces/net", iface_id="net", host_dev_name=TAP, guest_mac=GUEST_MAC)
            await self._request("PUT /vsock", guest_cid=3, uds_path=_VSOCK)
            if balloon:  # Its size can be read only with statistics on. The longest interval keeps an idle guest idle.
                await self._request("PUT /balloon", amount_mib=0, deflate_on_oom=True, stats_polling_interval_s=65535)
            await self._request("PUT /actions", action_type="InstanceStart")
            self._started_from = "kernel"

    async def restore(self, state: bytes) -> None:
        tracking = "track_dirty_pages" if self._release >= (1, 13) else "enable_diff_snapshots"
        async with self._killing_on_error(), self._talking("restore the guest"):
            os.pwrite(self._state, state if self._release >= (1, 14, 4) else kvmclock.without_realtime(state), 0)
            await self._request(
                "PUT /snapshot/load",
                snapshot_path=_STATE,
                mem_backend={"backend_type": "File", "backend_path": IMAGE},
                resume_vm=True,
                **{tracking: self._may_need_diff},
            )
            self._started_from = "snapshot"

    async def capture(self) -> bytes:
        async with self._talking("capture the guest"):
            await self._request("PATCH /vm", state="Paused")
            os.ftruncate(self._state, 0)
            if not await self._save_state_alone():
                await self._save_with_diff()
            if not (state := self._read_memory_file(self._state)):
                raise self._failure("capture the guest", "it saved no state")
            return state

    async def pause(self) -> None:
        if self._release in versions.HANGING:  # They run only the nodes that they once captured.
            await self.capture()
        async with self._talking("pause the guest"):
            await self._request("PATCH /vm", state="Paused")

    async def reclaim(self, free_mib: int) -> None:
        await asyncio.to_thread(self.written_pages)  # Finds the guest's memory before the balloon splits its mapping.
        async with self._talking("reclaim memory"):
            try:
                await self._move_balloon(free_mib)
            finally:
                await uncancellable(self._move_balloon(0))

    async def resume(self) -> None:
        async with self._talking("resume the guest"):
            await self._request("PATCH /vm", state="Resumed")

    async def connect(self) -> socket.socket:
        async with self._talking("reach envd"):
            return await vsock.connect(lambda: self._dial(_VSOCK), VSOCK_PORT)

    def written_pages(self) -> PageNumbers:
        if self.alive and not self._started_from:  # nothing is mapped yet
            return np.empty(0, np.int64)
        return super().written_pages()

    def console(self) -> str:
        return "".join(line for line in super().console().splitlines(keepends=True) if _NO_DUMP not in line)

    async def _save_state_alone(self) -> bool:
        """No request leaves the memory out. But its file is opened only once the state is whole, so name a folder."""
        fields = {"snapshot_type": "Full", "snapshot_path": _STATE, "mem_file_path": "."}
        _, reply = await api.request(self._dial(_API), "PUT /snapshot/create", **fields)
        as_expected = _NO_DUMP.encode() in reply
        if self._may_need_diff:
            return as_expected and os.fstat(self._state).st_size > 0
        if not as_expected:
            raise self._failure("serve PUT /snapshot/create", reply.decode(errors="replace"))
        return True

    async def _save_with_diff(self) -> None:
        """A diff is the smallest dump of memory, and is thrown away."""
        await self._request("PUT /snapshot/create", snapshot_type="Diff", snapshot_path=_STATE, mem_file_path=_DIFF)
        await asyncio.to_thread(_empty, os.dup(self._diff))

    def _regions(self) -> list[Region]:
        if self._started_from == "kernel":
            size = self._launch.machine_config.memory_mib << 20
            return first_boot.anonymous_regions(self.pid, size, self._release, self._kernel_arguments)
        return private_mappings(self.pid, Path("/", IMAGE)) if self._jailed else super()._regions()

    async def _move_balloon(self, mib: int) -> None:
        """Returns once it has that size, has stopped on the way or has had its time: the guest need not comply."""

        async def must_not_grow() -> bool:
            # Each run of pages that it takes from a restored guest is a mapping, and Firecracker dies at the limit.
            return mib > 0 and await asyncio.to_thread(short_of_mappings, self.pid)

        if await must_not_grow():
            return
        await self._request("PATCH /balloon", amount_mib=mib)
        deadline = time.monotonic() + _BALLOON_SECONDS
        sizes: deque[int] = deque(maxlen=_BALLOON_STALL)
        while mib not in sizes and (len(sizes) < _BALLOON_STALL or len(set(sizes)) > 1):
            if time.monotonic() > deadline or await must_not_grow():
                return
            await asyncio.sleep(0.02)
            sizes.append(json.loads(await self._request("GET /balloon/statistics"))["actual_mib"])

    def _dial(self, name: str) -> socket.socket | None:
        """Connect to a socket in the machine's folder, whose own path may be too long for a socket's address."""
        try:  # The folder is the monitor's, so a link there could lead to any socket of the host.
            entry = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=self._folder)
        except FileNotFoundError:
            return None
        with open(entry, "rb", 0), socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as stream:
            return None if stream.connect_ex(f"/proc/self/fd/{entry}") else stream.dup()

    def _open_folder(self, folder: Path) -> None:
        self._folder = os.open(folder, os.O_PATH)
        self._resources.callback(os.close, self._folder)

    def _jail_file(self, name: str) -> int:
        descriptor = os.open(name, os.O_RDWR | os.O_CREAT | os.O_EXCL, dir_fd=self._folder)
        os.fchmod(descriptor, 0o666)
        self._resources.callback(os.close, descriptor)
        return descriptor

    async def _readable_path(self, name: str, file: Path) -> str:
        """A path by which Firecracker can read `file`."""
        if not self._jailed:
            return str(file.absolute())
        await self._copy(name, file, self._jail_file(name))
        return name

    async def _request(self, route: str, **fields: object) -> bytes:
        succeeded, reply = await api.request(self._dial(_API), route, **fields)
        if not succeeded:
            raise self._failure(f"serve {route}", reply.decode(errors="replace"))
        return reply


def _empty(file: int) -> None:
    """Closes `file`, which is this thread's own so that a `kill` meanwhile cannot hand its number to another."""
    with open(file, "r+b", buffering=0) as opened:
        opened.truncate(0)
