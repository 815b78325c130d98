"""QEMU's microvm, on KVM or emulated. docs/monitors.md gives the reasons behind the recipe."""

import asyncio
import json
import os
import shutil
import socket
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cached_property
from pathlib import Path
from typing import Literal

from qemu.qmp import ExecuteError, QMPClient, QMPError

from storage import linux
from storage.concurrency import gather_all
from vmm import x86
from vmm.compatibility import Compatibility
from vmm.confinement import netns
from vmm.confinement.qemu_jail import FIXES, QemuJail, strongest
from vmm.machine import GUEST_MAC, BootFiles, LaunchConfig, Machine, MachineError
from vmm.monitors.process_machine import ProcessMachine
from vmm.process import version_of


class Qemu:
    disk_transport: Literal["nbd"] = "nbd"
    gives_balloon = False
    pause_stops_clock = True
    can_take_over = True

    def __init__(self, accelerator: x86.Accelerator) -> None:
        self.accelerator = accelerator

    @cached_property
    def compatibility(self) -> Compatibility:
        return Compatibility.of_host("qemu", version_of(x86.QEMU), self.accelerator)

    @cached_property
    def jail(self) -> QemuJail:
        """Blocks, the first time."""
        if not (program := shutil.which(x86.QEMU)):
            raise MachineError(f"{x86.QEMU} is not installed, or is not executable")
        return strongest(Path(program).resolve(), self.accelerator == "kvm")

    def missing_protections(self) -> dict[str, str]:
        return {protection: fix for protection, fix in FIXES.items() if protection not in self.jail.protections}

    async def boot(self, launch: LaunchConfig, files: BootFiles) -> Machine:
        return await self.prepare(launch, files)

    async def prepare(self, launch: LaunchConfig, files: BootFiles | None = None) -> Machine:
        machine = QemuMachine(launch)
        await machine.start(self.accelerator, await asyncio.to_thread(lambda: self.jail), files)
        return machine


class QemuMachine(ProcessMachine):
    name = "QEMU"

    async def start(self, accelerator: x86.Accelerator, jail: QemuJail, files: BootFiles | None) -> None:
        """Boot `files`, or without them wait for `restore`."""
        async with self._killing_on_error():
            with ExitStack() as child_ends:
                self._state = self._memory_file("state")
                inherited = [self._state]
                writable: list[Path] = []

                def channel() -> tuple[socket.socket, int]:
                    ours, theirs = socket.socketpair()
                    self._resources.enter_context(ours).setblocking(False)
                    inherited.append(child_ends.enter_context(theirs).fileno())
                    return ours, theirs.fileno()

                def by_descriptor(file: Path) -> str:
                    """QEMU cannot reach the folders that its files are in."""
                    inherited.append(descriptor := os.open(file, os.O_PATH))
                    child_ends.callback(os.close, descriptor)
                    writable.append(file)
                    return f"/proc/self/fd/{descriptor}"

                control, control_end = channel()
                self._envd, envd_end = channel()
                command = [str(jail.program)]
                command += _options(self._launch, accelerator, control_end, envd_end, by_descriptor)
                nic = f"virtio-net-device,mac={GUEST_MAC}"
                if (tap := self._launch.tun) is not None:
                    with suppress(FileExistsError):  # The monitor that this one takes over from has done it.
                        netns.attach(tap)
                    inherited.append(tap)
                    command += ["-netdev", f"tap,id=net,fd={tap}"]
                    nic += ",netdev=net"
                command += ["-device", nic]
                if files:
                    for name, file in (("kernel", files.kernel), ("initrd", files.initramfs)):
                        inherited.append(copy := linux.memory_file(name))
                        child_ends.callback(os.close, copy)
                        await self._copy(name, file, copy)
                        command += [f"-{name}", f"/proc/self/fd/{copy}"]
                    command += ["-append", x86.kernel_arguments("qemu", accelerator, self._launch.zero_freed_pages)]
                else:
                    self._incoming, incoming_end = channel()
                    command += ["-incoming", f"fd:{incoming_end}"]
                if isinstance(self._launch.disk, socket.socket):
                    inherited.append(self._launch.disk.fileno())
                # The emulator fills megabytes with translated code in every fork, which huge pages make cheaper.
                await self._spawn(lambda _: jail.enter(command, writable), inherited, huge_pages=accelerator == "tcg")

            await self._open_control(control)
            # A private page would hide what is written to the image from now until `restore`.
            if not files and len(await asyncio.to_thread(self.written_pages)):
                raise self._failure("wait for a snapshot", "it has already written to the guest's memory")

    async def restore(self, state: bytes) -> None:
        # QEMU already listens on `_incoming`, and runs the guest once it has read the state: no command is needed.
        async with self._killing_on_error(), self._talking("restore the guest"):
            with self._incoming, self._qmp.listener("RESUME") as resumed:
                await asyncio.get_running_loop().sock_sendall(self._incoming, state)
                self._incoming.shutdown(socket.SHUT_WR)
                await resumed.get()

    async def capture(self) -> bytes:
        async with self._talking("capture the guest"):
            # Sent together, run in order. Despite its name the second needs no Xen: it saves everything but memory.
            await gather_all(
                self._execute("stop"),
                self._execute("xen-save-devices-state", filename=f"/proc/self/fd/{self._state}", live=False),
            )
            return self._read_memory_file(self._state)

    async def pause(self) -> None:
        async with self._talking("pause the guest"):
            await self._execute("stop")

    async def reclaim(self, free_mib: int) -> None:
        """It has no balloon."""

    async def resume(self) -> None:
        async with self._talking("resume the guest"):
            await self._execute("cont")

    async def connect(self) -> socket.socket:
        if not self.alive:
            raise self._gone("reach envd")
        return self._envd.dup()  # a serial port has no connections, only the one stream

    async def _open_control(self, control: socket.socket) -> None:
        self._qmp = QMPClient()
        self._qmp.events.event_filter = lambda _: False  # or it keeps every event, and a guest can cause them at will
        self._resources.push_async_callback(self._close_control)
        async with self._talking("start"):
            try:
                await self._qmp.connect(control)
            except QMPError as error:
                raise ConnectionError(error) from error

    async def _close_control(self) -> None:
        with suppress(QMPError, OSError, EOFError):  # it raises whatever ended the connection
            await self._qmp.disconnect()

    async def _execute(self, command: str, **arguments: object) -> None:
        try:
            await self._qmp.execute(command, arguments)
        except ExecuteError as error:
            raise self._failure(f"run {command}", error) from error
        except QMPError as error:
            raise ConnectionError(error) from error


def _options(
    launch: LaunchConfig, accelerator: x86.Accelerator, control: int, envd: int, name: Callable[[Path], str]
) -> list[str]:
    """The same devices in the same order for every process, or one's state would not load in the next."""
    image, memory = name(launch.image), f"{launch.machine_config.memory_mib}M"
    options = [
        ("-machine", f"{x86.QEMU_BOARD},memory-backend=ram,suppress-vmdesc=on"),
        ("-accel", accelerator),
        ("-cpu", "host" if accelerator == "kvm" else x86.EMULATED_CPU),
        ("-smp", str(launch.machine_config.vcpus)),
        ("-m", memory),
        # Never add a balloon: it punches holes in the image even under share=off, and so corrupts every sibling.
        ("-object", f"memory-backend-file,id=ram,size={memory},mem-path={image},share=off,dump=off"),
        ("-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny"),
        ("-display", "none"),
        ("-serial", "stdio"),
        # Saved device state has neither of these sections of a migration.
        ("-global", "migration.send-configuration=off"),
        ("-global", "migration.store-global-state=off"),
        # Or every restored guest is made to announce its address, five times.
        ("-global", "migration.announce-rounds=0"),
        ("-chardev", f"socket,id=control,fd={control}"),
        ("-mon", "control,mode=control"),
        ("-blockdev", json.dumps({"node-name": "disk", "discard": "unmap", **_disk_backend(launch.disk, name)})),
        # Given a geometry, QEMU does not read the disk to guess one. A full disk is the guest's error, not a pause.
        ("-device", "virtio-blk-device,drive=disk,cyls=16383,heads=16,secs=63,werror=report,rerror=report"),
        ("-chardev", f"socket,id=envd,fd={envd}"),
        ("-device", "virtio-serial-device,max_ports=2"),
        ("-device", "virtserialport,chardev=envd,name=envd"),
    ]
    return ["-nodefaults", "-no-user-config", "-no-reboot", *(word for pair in options for word in pair)]


def _disk_backend(disk: socket.socket | Path, name: Callable[[Path], str]) -> dict[str, object]:
    if isinstance(disk, Path):
        return {"driver": "file", "filename": name(disk), "locking": "off"}
    return {"driver": "nbd", "server": {"type": "fd", "str": str(disk.fileno())}}
