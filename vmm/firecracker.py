"""Firecracker, the production monitor. docs/monitors.md gives the reasons behind the recipe."""

import asyncio
import json
import os
import re
import socket
from collections import deque
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np

from envd.protocol import VSOCK_PORT
from vmm import x86
from vmm.machine import GUEST_MAC, PAGE, BootFiles, Machine, MachineError, PageNumbers, Rig, Signature
from vmm.network.namespace import TAP
from vmm.pagemap import GuestMemory, Region, private_mappings
from vmm.process import ProcessMachine, version_of
from vmm.tasks import finish

OLDEST_RELEASE = (1, 12)

# Snapshots record these names, so they are the same for all machines, each in its own folder and network namespace.
_DISK, _VSOCK = "disk", "vsock"
_API = "api"
_VSOCK_PATIENCE = 2.0
_BALLOON_STALL = 50


class Firecracker:
    disk_transport: Literal["fuse"] = "fuse"

    def __init__(self, binary: Path) -> None:
        self.binary = binary.absolute()

    @cached_property
    def signature(self) -> Signature:
        return Signature("firecracker", version_of(self.binary), "kvm", x86.ARCHITECTURE, x86.host_cpu(), x86.tsc_khz())

    def objection(self, made_by: Signature) -> str | None:
        return self.signature.objection(made_by)

    async def boot(self, rig: Rig, files: BootFiles) -> Machine:
        machine = await self.prepare(rig)
        await machine.boot(files)
        return machine

    async def prepare(self, rig: Rig) -> "FirecrackerMachine":
        version = await asyncio.to_thread(lambda: self.signature.version)
        release = tuple(map(int, version.split(".")))
        if release < OLDEST_RELEASE:
            raise MachineError(f"Firecracker {version} is too old: use {'.'.join(map(str, OLDEST_RELEASE))} or later")
        machine = FirecrackerMachine(rig, release)
        await machine.start(self.binary)
        return machine


class FirecrackerMachine(ProcessMachine):
    name = "Firecracker"

    def __init__(self, rig: Rig, release: tuple[int, ...]) -> None:
        super().__init__(rig)
        self._release = release
        self._origin: Literal["kernel", "snapshot"] | None = None

    async def start(self, binary: Path) -> None:
        if not isinstance(self._rig.disk, Path):
            raise TypeError("Firecracker takes its disk as a file")
        async with self._all_or_nothing():
            (self._rig.folder / _DISK).symlink_to(self._rig.disk.absolute())
            self._folder = os.open(self._rig.folder, os.O_PATH)
            self._resources.callback(os.close, self._folder)
            self._state, self._diff = self._memory_file("state"), self._memory_file("diff")
            # Firecracker makes its own tap, which in an empty network namespace leads nowhere.
            unshare = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
            if self._rig.network is not None:
                unshare = ["nsenter", f"--net=/proc/{os.getpid()}/fd/{self._rig.network}"]
            command = [str(binary), "--api-sock", _API, "--level", "Warning"]
            await self._spawn(command, [self._state, self._diff], inside=unshare)
            async with self._asking("start"):
                # It neither takes a listening socket nor says when it has made one.
                while (api := self._dial(_API)) is None:
                    await asyncio.sleep(0.002)
                api.close()

    async def boot(self, files: BootFiles) -> None:
        shape = self._rig.shape
        async with self._all_or_nothing(), self._asking("boot the guest"):
            await self._request(
                "PUT /machine-config", vcpu_count=shape.vcpus, mem_size_mib=shape.memory_mib, track_dirty_pages=True
            )
            await self._request(
                "PUT /boot-source",
                kernel_image_path=str(files.kernel.absolute()),
                initrd_path=str(files.initramfs.absolute()),
                boot_args=x86.FIRECRACKER_KERNEL_ARGUMENTS,
            )
            await self._request(
                "PUT /drives/disk", drive_id="disk", path_on_host=_DISK, is_root_device=False, is_read_only=False
            )
            await self._request("PUT /network-interfaces/net", iface_id="net", host_dev_name=TAP, guest_mac=GUEST_MAC)
            await self._request("PUT /vsock", guest_cid=3, uds_path=_VSOCK)
            # Its size can be read only with statistics on. The longest interval keeps an idle guest idle.
            await self._request("PUT /balloon", amount_mib=0, deflate_on_oom=True, stats_polling_interval_s=65535)
            await self._request("PUT /actions", action_type="InstanceStart")
            self._origin = "kernel"

    async def restore(self, state: bytes) -> None:
        tracking = "track_dirty_pages" if self._release >= (1, 13) else "enable_diff_snapshots"
        async with self._all_or_nothing(), self._asking("restore the guest"):
            os.pwrite(self._state, state, 0)
            await self._request(
                "PUT /snapshot/load",
                snapshot_path=f"/proc/self/fd/{self._state}",
                mem_backend={"backend_type": "File", "backend_path": str(self._rig.image.absolute())},
                resume_vm=True,
                **{tracking: True},
            )
            self._origin = "snapshot"

    async def capture(self) -> bytes:
        async with self._asking("capture the guest"):
            await self._request("PATCH /vm", state="Paused")
            # Device state comes only with a dump of memory. A diff is the smallest, and is thrown away.
            await self._request(
                "PUT /snapshot/create",
                snapshot_type="Diff",
                snapshot_path=f"/proc/self/fd/{self._state}",
                mem_file_path=f"/proc/self/fd/{self._diff}",
            )
            state = self._read_memory_file(self._state)
            await asyncio.to_thread(_empty, os.dup(self._diff))
            return state

    async def pause(self) -> None:
        async with self._asking("pause the guest"):
            await self._request("PATCH /vm", state="Paused")

    async def reclaim(self, free_mib: int) -> None:
        await asyncio.to_thread(self.written_pages)  # Finds the guest's memory before the balloon splits its mapping.
        async with self._asking("reclaim memory"):
            try:
                await self._move_balloon(free_mib)
            finally:
                await finish(self._move_balloon(0))

    async def resume(self) -> None:
        async with self._asking("resume the guest"):
            await self._request("PATCH /vm", state="Resumed")

    async def connect(self) -> socket.socket:
        loop = asyncio.get_running_loop()
        async with self._asking("reach envd"):
            if stream := self._dial(_VSOCK):
                with stream, suppress(ConnectionError, TimeoutError):
                    async with asyncio.timeout(_VSOCK_PATIENCE):
                        await loop.sock_sendall(stream, b"CONNECT %d\n" % VSOCK_PORT)
                        # "OK <port>", a byte at a time because what follows it is envd's.
                        while byte := await loop.sock_recv(stream, 1):
                            if byte == b"\n":
                                return stream.dup()
            return _ended_stream()

    def written_pages(self) -> PageNumbers:
        if self.alive and not self._origin:  # nothing is mapped yet
            return np.empty(0, np.int64)
        return super().written_pages()

    def _regions(self) -> list[Region]:
        return self._anonymous_regions() if self._origin == "kernel" else super()._regions()

    def _anonymous_regions(self) -> list[Region]:
        """A first boot's memory has no name. Know it by its size, and its start by the command line left there."""
        size = self._rig.shape.memory_mib << 20
        low = min(size, x86.firecracker_low_memory(self._release))
        high = size - low
        mappings = private_mappings(self.pid, None)

        def sized(wanted: int) -> list[int]:
            return [mapping.address for mapping in mappings if mapping.size == wanted]

        # Two regions are two mappings, or one if they happen to touch, in either order.
        layouts = [(start, start + low) for start in sized(size)] + [(start + high, start) for start in sized(size)]
        if len(sized(high)) == 1:
            layouts += [(start, sized(high)[0]) for start in sized(low)]
        for low_start, high_start in layouts:
            regions = [Region(low_start, low, 0), Region(high_start, high, low)][: 2 if high else 1]
            page = GuestMemory(self.pid, regions, size).read_pages(np.array([x86.FIRECRACKER_COMMAND_LINE_AT // PAGE]))
            if page.tobytes().startswith(x86.FIRECRACKER_KERNEL_ARGUMENTS.encode()):
                return regions
        raise MachineError("none of its mappings looks like a guest")

    async def _move_balloon(self, mib: int) -> None:
        """Returns once it has that size, or has stopped on the way: the guest need not comply."""
        await self._request("PATCH /balloon", amount_mib=mib)
        sizes: deque[int] = deque(maxlen=_BALLOON_STALL)
        while mib not in sizes and (len(sizes) < _BALLOON_STALL or len(set(sizes)) > 1):
            await asyncio.sleep(0.02)
            sizes.append(json.loads(await self._request("GET /balloon/statistics"))["actual_mib"])

    def _dial(self, name: str) -> socket.socket | None:
        """Connect to a socket in the machine's folder, whose own path may be too long for a socket's address."""
        stream = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        if stream.connect_ex(f"/proc/self/fd/{self._folder}/{name}") == 0:
            return stream
        stream.close()
        return None

    async def _request(self, route: str, **fields: object) -> bytes:
        """Each has its own connection, so the late reply to a cancelled request is never taken for another's."""
        if not (stream := self._dial(_API)):
            raise ConnectionRefusedError("its API socket is closed")
        body = json.dumps(fields) if fields else ""
        reader, writer = await asyncio.open_unix_connection(sock=stream)
        try:
            writer.write(f"{route} HTTP/1.1\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
            head = await reader.readuntil(b"\r\n\r\n")
            length = re.search(rb"Content-Length: (\d{1,6})", head)
            reply = await reader.readexactly(int(length[1])) if length else head
            if not head.startswith(b"HTTP/1.1 2"):
                raise self._failure(f"serve {route}", reply.decode(errors="replace"))
            return reply
        finally:
            writer.close()


def _empty(file: int) -> None:
    """Closes `file`, which is this thread's own so that a `kill` meanwhile cannot hand its number to another."""
    try:
        os.ftruncate(file, 0)
    finally:
        os.close(file)


def _ended_stream() -> socket.socket:
    ours, theirs = socket.socketpair(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    theirs.close()
    return ours
