"""Pick the fastest monitor that really boots a guest here. An open /dev/kvm proves nothing."""

import asyncio
import hashlib
import logging
import os
import shutil
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import NamedTemporaryFile, TemporaryDirectory
from typing import Literal

from envd.client import Client
from envd.protocol import Disconnected
from vmm import x86
from vmm.binaries import NoFirecracker, find_firecracker
from vmm.firecracker import Firecracker
from vmm.guest import tools
from vmm.machine import BootFiles, MachineError, Monitor, Rig, Shape
from vmm.qemu import Qemu
from vmm.release import PINNED, fetch_firecracker

KVM, FUSE = Path("/dev/kvm"), Path("/dev/fuse")

QUICK_BOOT = 6.0
"""Seconds. A guest that takes longer would be no better off than emulated."""
SLOW_BOOT = 180.0
"""For Firecracker asked for by name, which may be running inside an emulated host."""

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Choice:
    monitor: Monitor
    reason: str
    """One sentence: what was chosen, and why nothing faster was."""


async def choose(
    wanted: Literal["auto", "firecracker", "qemu"], files: BootFiles, cache: Path, firecracker: Path | None
) -> Choice:
    """Raises MachineError, with the cause and its fix, if nothing that is `wanted` can run."""
    if wanted == "qemu":
        return await _choose_qemu(files, cache, "QEMU was asked for")
    try:
        monitor = await _working_firecracker(files, cache, firecracker, insist=wanted == "firecracker")
    except _Unusable as obstacle:
        if wanted == "firecracker":
            raise MachineError(f"Firecracker cannot run here: {obstacle.cause}. {obstacle.fix}.") from obstacle
        return await _choose_qemu(files, cache, f"Firecracker cannot run here ({obstacle.cause})")
    return Choice(monitor, f"Using Firecracker {await _version(monitor)} on KVM.")


class _Unusable(Exception):
    def __init__(self, cause: str, fix: str) -> None:
        super().__init__(cause)
        self.cause, self.fix = cause, fix


async def _choose_qemu(files: BootFiles, cache: Path, why: str) -> Choice:
    if not shutil.which(x86.QEMU):
        raise MachineError(f"{why}, and {x86.QEMU} is not installed. Install the package qemu-system-x86.")
    obstacle = await _kvm_obstacle(files, cache)
    monitor = Qemu("tcg" if obstacle else "kvm")
    if obstacle and obstacle not in why:
        why += f" and {obstacle}"
    return Choice(monitor, f"Using QEMU {await _version(monitor)} {'emulated' if obstacle else 'on KVM'}, as {why}.")


async def _working_firecracker(files: BootFiles, cache: Path, given: Path | None, insist: bool) -> Firecracker:
    if cause := _device_obstacle(KVM):
        raise _Unusable(cause, "Enable virtualisation and join the kvm group, or use --monitor qemu")
    if cause := _device_obstacle(FUSE):
        raise _Unusable(cause, "Install fuse3 (in a container, pass the device in), or use --monitor qemu")

    async def download() -> str | None:
        unproven = await _kvm_obstacle(files, cache)
        return unproven or await _verdict(cache, PINNED.url, lambda: _download(cache), retry=insist)

    try:
        monitor = await find_firecracker(cache, given, download)
    except NoFirecracker as missing:
        raise _Unusable(missing.cause, missing.fix) from missing
    if cause := await _boot_verdict(monitor, monitor.binary, files, cache, insist):
        raise _Unusable(cause, "Check that KVM runs this kernel and `unshare -rn` works, or use --monitor qemu")
    return monitor


async def _kvm_obstacle(files: BootFiles, cache: Path) -> str | None:
    if obstacle := _device_obstacle(KVM):
        return obstacle
    if not (qemu := shutil.which(x86.QEMU)):
        return "QEMU is not there to test KVM with"
    cause = await _boot_verdict(Qemu("kvm"), Path(qemu), files, cache, insist=False)
    return cause and f"{KVM} opens but {cause}"


def _device_obstacle(device: Path) -> str | None:
    try:
        os.close(os.open(device, os.O_RDWR))
    except OSError as error:
        return f"{device} does not exist" if isinstance(error, FileNotFoundError) else f"{device} may not be opened"
    return None


async def _download(cache: Path) -> str | None:
    try:
        await asyncio.to_thread(fetch_firecracker, cache, log.info, PINNED)
    except (MachineError, OSError) as error:
        return str(error)
    return None


async def _version(monitor: Monitor) -> str:
    """Also keeps the first, blocking look at the signature off the event loop."""
    return await asyncio.to_thread(lambda: monitor.signature.version)


async def _boot_verdict(monitor: Monitor, program: Path, files: BootFiles, cache: Path, insist: bool) -> str | None:
    patience = SLOW_BOOT if insist else QUICK_BOOT
    stats = [path.stat() for path in (program, files.kernel)]
    question = repr([patience, *((stat.st_size, stat.st_mtime_ns) for stat in stats)])
    return await _verdict(cache, question, lambda: _try_booting(monitor, files, patience), retry=insist)


async def _verdict(cache: Path, question: str, ask: Callable[[], Awaitable[str | None]], retry: bool) -> str | None:
    """What went wrong, if anything, remembered until the host reboots. With `retry`, only a success is trusted."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    record = cache / "verdicts" / hashlib.sha256(f"{boot} {os.geteuid()} {question}".encode()).hexdigest()[:32]
    with suppress(FileNotFoundError):
        if not ((remembered := record.read_text()) and retry):
            return remembered or None
    failure = await ask()
    record.parent.mkdir(parents=True, exist_ok=True)
    with NamedTemporaryFile("w", dir=record.parent, delete=False) as draft:
        draft.write(failure or "")
    os.replace(draft.name, record)
    return failure


async def _try_booting(monitor: Monitor, files: BootFiles, patience: float) -> str | None:
    with TemporaryDirectory(prefix="treesearch-trial-") as scratch:
        rig = await asyncio.to_thread(_blank_rig, Path(scratch))
        try:
            async with AsyncExitStack() as stack, asyncio.timeout(patience):
                machine = await monitor.boot(rig, files)
                stack.push_async_callback(machine.kill)
                envd = stack.enter_context(closing(Client(machine.connect)))
                envd.handshake(2 * patience)
                await envd.call("health", None)
        except TimeoutError:
            return f"no guest boots within {patience:g} s"
        except (MachineError, Disconnected) as error:
            log.info("A trial boot failed. %s", error)
            return f"a trial boot ended with {str(error).splitlines()[-1].strip()!r}"
    return None


def _blank_rig(scratch: Path) -> Rig:
    shape = Shape(memory_mib=256, disk_mib=8)
    folder, image, disk = scratch / "machine", scratch / "image", scratch / "disk"
    folder.mkdir()
    image.touch()
    os.truncate(image, shape.memory_mib << 20)
    tools.run([tools.find("mke2fs", "e2fsprogs"), "-q", "-t", "ext4", disk, f"{shape.disk_mib}M"])
    return Rig(shape, folder, image, disk)
