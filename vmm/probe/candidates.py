"""The three ways to run a guest, and whether each works on this host. An open /dev/kvm proves nothing."""

import asyncio
import logging
import os
import shutil
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path

from storage.space import is_disk_full
from vmm import x86
from vmm.compatibility import Compatibility
from vmm.machine import BootFiles, MachineError, Monitor, MonitorUnusable
from vmm.monitors.firecracker.binaries import find_firecracker, replaced_by
from vmm.monitors.firecracker.machine import Firecracker
from vmm.monitors.firecracker.release import EARLIER, PINNED, fetch_firecracker
from vmm.monitors.qemu import Qemu
from vmm.pool import Pool
from vmm.probe import trial
from vmm.probe.trial import TrialResult

log = logging.getLogger(__name__)

KVM = Path("/dev/kvm")

QUICK_BOOT = 6.0
"""Seconds. A guest that takes longer on an idle host would be no better off than emulated."""
SLOW_BOOT = 180.0
"""Where KVM is required. It may be that of an emulated host."""
_MAX_LOAD = 3.0
"""A quick boot is allowed longer on a busy host, up to this many times."""
_TRY_AGAIN = "That is remembered, but `treesearch doctor` tries again, and --accelerator kvm also waits longer"


class Candidate(Enum):
    """Fastest first. None restores another's snapshots."""

    FIRECRACKER = "firecracker", "kvm", "Firecracker"
    QEMU_ON_KVM = "qemu", "kvm", "QEMU on KVM"
    EMULATED = "qemu", "emulated", "emulated QEMU"

    def __init__(self, monitor: str, accelerator: str, title: str) -> None:
        self.monitor, self.accelerator, self.title = monitor, accelerator, title

    @classmethod
    def of(cls, compatibility: Compatibility) -> "Candidate | None":
        named = compatibility.monitor, {"tcg": "emulated"}.get(compatibility.accelerator, compatibility.accelerator)
        return next((each for each in cls if (each.monitor, each.accelerator) == named), None)

    @property
    def flags(self) -> str:
        return f"--monitor {self.monitor} --accelerator {self.accelerator}"


@dataclass
class Prober:
    """Tries candidates on this host."""

    files: BootFiles
    cache: Path
    firecracker: Path | None
    open_pool: Callable[[Monitor], AbstractAsyncContextManager[Pool]]
    """As the server will open its own: in the same folder, with the same disk transport and confinement."""
    progress: Callable[[str], None]
    retry: bool = False
    """Whether to disregard remembered failures."""
    ublk: bool = False
    """Whether Firecracker's disks go through ublk, and not FUSE."""
    _fresh: dict[str, TrialResult] = field(default_factory=dict, init=False)

    async def working(self, candidate: Candidate, required: bool) -> Monitor:
        """Raises `MonitorUnusable`. If it is `required`, wait long, and disregard remembered failures."""
        if candidate is Candidate.FIRECRACKER and self.firecracker:
            await self._find_firecracker(required)  # A wrong setting is worth naming on any host.
        if candidate.accelerator == "kvm":
            _require_kvm()
        if candidate is Candidate.FIRECRACKER:
            return await self._working_firecracker(required)
        if not (program := shutil.which(x86.QEMU)):
            raise MonitorUnusable(f"{x86.QEMU} is not installed", "Install the package qemu-system-x86")
        if candidate is Candidate.EMULATED:  # Nothing is left to fall back to, so a trial would decide nothing.
            return Qemu("tcg")
        return await self._tried(Qemu("kvm"), Path(program), required)

    async def _working_firecracker(self, required: bool) -> Monitor:
        """A host that ran before an upgrade must still run, though the release that is now pinned fails on it."""

        async def tried(firecracker: Firecracker) -> Monitor:
            firecracker.disk_transport = "ublk" if self.ublk else "fuse"
            return await self._tried(firecracker, firecracker.binary, required)

        first = await self._find_firecracker(required)
        try:
            return await tried(first)
        except MonitorUnusable as obstacle:
            may_fall_back = required and not self.firecracker
            if may_fall_back and (earlier := await asyncio.to_thread(replaced_by, first, self.cache)):
                with suppress(MonitorUnusable):
                    await tried(earlier)
                    stays = "Firecracker %s is no longer supported, but stays in use, since %s cannot run here: %s"
                    log.warning(stays, earlier.version, first.version, obstacle)
                    return earlier
            raise

    async def _find_firecracker(self, required: bool) -> Firecracker:
        no_kvm: MonitorUnusable | None = None

        async def download() -> str | None:
            nonlocal no_kvm
            try:
                if not required:  # Nothing is downloaded on the off chance.
                    await self.working(Candidate.QEMU_ON_KVM, required=False)
            except MonitorUnusable as obstacle:
                return str(no_kvm := obstacle)
            # A host that is offline, and has an earlier release to go on with, must not wait at every start.
            return await self._download(required and not any(each.binary(self.cache).exists() for each in EARLIER))

        try:
            return await find_firecracker(self.cache, self.firecracker, download)
        except MonitorUnusable as missing:
            raise no_kvm or missing from None

    async def _download(self, required: bool) -> str | None:
        """Why it failed, if it did."""
        if (known := self._recall(PINNED.url, required)) and known.failure:
            return known.failure
        try:
            await asyncio.to_thread(fetch_firecracker, self.cache, self.progress, PINNED)
        except (MachineError, OSError) as error:
            self._remember(PINNED.url, TrialResult(failure=str(error)))
            return str(error)
        return None

    async def _tried(self, monitor: Monitor, program: Path, required: bool) -> Monitor:
        built_from = [(stat.st_size, stat.st_mtime_ns) for stat in map(os.stat, (program, self.files.kernel))]
        quick, slow = ((timeout, monitor.disk_transport, *built_from) for timeout in (QUICK_BOOT, SLOW_BOOT))
        result = self._recall(quick, required) or (self._recall(slow, required) if required else None)
        try:
            if not result or not result.failure:
                async with self.open_pool(monitor) as pool:
                    # Never remembered, since what may be mounted depends on the folder, and policies change.
                    await trial.start_monitor(pool.host)
                    if not result:
                        self._remember(slow if required else quick, result := await self._try(pool, required))
        except trial.TrialFailed as failure:
            raise MonitorUnusable(str(failure)) from failure
        except OSError as error:
            if not is_disk_full(error):
                raise
            return monitor  # No other would do better, and the server must start for its user to prune.
        if result.failure:
            fix = "Check that this host's KVM runs Linux guests" if required else _TRY_AGAIN
            raise MonitorUnusable(f"{KVM} opens, but {result.failure}", fix)
        return monitor

    async def _try(self, pool: Pool, required: bool) -> TrialResult:
        load = trial.host_load()
        timeout = SLOW_BOOT if required else round(QUICK_BOOT * min(max(load, 1), _MAX_LOAD), 1)
        self.progress(f"Trying a boot, a capture and a restore with {pool.host.monitor.compatibility.monitor} on KVM")
        try:
            await trial.run_guest(pool, self.files, timeout)
        except trial.SlowBoot as failure:
            return TrialResult(failure=f"{failure}{' while the host is busy' * (load > 1)}", busy=load > 1)
        except trial.TrialFailed as failure:
            return TrialResult(failure=str(failure))
        return TrialResult()

    def _recall(self, key: object, required: bool) -> TrialResult | None:
        result = trial.recall(self.cache, key)
        if result and result.failure and (required or self.retry):
            result = None
        return result if required else self._fresh.get(repr(key), result)

    def _remember(self, key: object, result: TrialResult) -> None:
        self._fresh[repr(key)] = result
        trial.remember(self.cache, key, result)


def _require_kvm() -> None:
    try:
        os.close(os.open(KVM, os.O_RDWR))
    except FileNotFoundError:
        fix = "Enable virtualisation, or in a container pass the device in"
        raise MonitorUnusable(f"{KVM} does not exist", fix) from None
    except OSError:
        raise MonitorUnusable(f"{KVM} may not be opened", "Join the kvm group, and log in again") from None
