"""Checks that need no server: programs, folders, the monitor, its protections, and the stored guests' balloons."""

import asyncio
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from treesearch import TreesearchError
from treesearch.display import size
from treesearch.doctor.findings import Finding
from treesearch.lineage import DatabaseError
from treesearch.lineage.compatibility import with_unsafe_balloons
from treesearch.settings import Settings
from treesearch.worker.bootstrap import GVISOR_ADVICE, open_network
from vmm.bootimage import cache_dir
from vmm.confinement import cgroups
from vmm.gvisor import runsc
from vmm.machine import MachineError, MonitorUnusable
from vmm.monitors.installed import REBUILD
from vmm.probe.choice import Choice

_PROGRAMS = {"qemu-system-x86_64": "qemu-system-x86", "setpriv": "util-linux", "mke2fs": "e2fsprogs"}
_MIN_FREE = 2 << 30
_PROTECTIONS = {
    "user": ("each monitor runs as a user of its own", "monitors run as the server's user"),
    "network": ("monitors cannot see the host's network", "monitors can use the host's network"),
    "files": ("a monitor sees no other guest's files", "a monitor can open any file that its user can"),
    "cpu": ("each monitor's CPU time is limited", "a monitor's CPU time has no limit"),
    "memory": ("each monitor's memory is limited", "a monitor's memory has no limit"),
    "pids": ("each monitor's threads are limited", "a monitor's threads have no limit"),
}

_BALLOONS = "stored balloons"
_MAX_NAMES = 20


def requirements(settings: Settings) -> Iterator[Finding]:
    for program, package in _PROGRAMS.items():
        found = shutil.which(program) or shutil.which(program, path="/usr/sbin:/sbin")
        yield Finding(program, "ok", found) if found else Finding(program, "failed", "not found", f"Install {package}.")
    yield _folder("data directory", settings.data_dir, "--data-dir")
    yield _folder("cache", cache_dir(), "TREESEARCH_CACHE_DIR")
    if settings.network:
        yield asyncio.run(_networking(settings))


async def _networking(settings: Settings) -> Finding:
    try:
        async with open_network(settings):
            return Finding("networking", "ok", "through pasta" if os.geteuid() else "forwarded by the host")
    except MachineError as error:
        cause, found, fix = str(error).rpartition("; ")
        return Finding("networking", "failed", cause, fix) if found else Finding("networking", "failed", fix)


def nearest_folder(path: Path) -> Path | None:
    """The folder itself or, until it exists, the one that it would be made in. None if that cannot be written to."""
    nearest = next(each for each in (path, *path.parents) if os.path.exists(each))
    return nearest if nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK) else None


def _folder(name: str, path: Path, setting: str) -> Finding:
    if not (nearest := nearest_folder(path)):
        return Finding(name, "failed", f"{path} is not a writable folder", f"Choose another with {setting}.")
    free = shutil.disk_usage(nearest).free
    if free < _MIN_FREE:
        fix = f"Free {size(_MIN_FREE)}, or choose another with {setting}."
        return Finding(name, "failed", f"{path} has {size(free)} free", fix)
    return Finding(name, "ok", f"{path}, {size(free)} free")


def monitor(choice: Choice) -> Iterator[Finding]:
    if choice.candidate.accelerator == "kvm":
        yield Finding("monitor", "ok", choice.reason)
    else:
        fix = "Guests run, but some 15 times slower. Where KVM works, --accelerator kvm takes it for new trees."
        yield Finding("monitor", "warning", choice.reason, fix)
    if choice.warning:
        yield Finding("stored snapshots", "warning", choice.warning)
    if choice.candidate.monitor == "firecracker":
        yield from vm_creation(choice.monitor.compatibility.kernel)


def gvisor(settings: Settings, choice: Choice) -> Finding:
    """Whether it could run, and whether it is worth choosing. It is a fault only where the settings ask for it."""
    is_default, is_emulated = settings.runtime == "gvisor", choice.candidate.accelerator != "kvm"
    try:
        runsc.namespaces()
        if settings.runsc:
            runsc.version(settings.runsc)
    except MonitorUnusable as obstacle:
        return Finding("gvisor", "failed" if is_default or settings.runsc else "warning", str(obstacle))
    if is_default:
        return Finding("gvisor", "ok", "new trees run on gVisor, and the host allows its namespaces")
    return Finding("gvisor", "ok", GVISOR_ADVICE if is_emulated else "the host allows the namespaces that gVisor needs")


def vm_creation(kernel: str | None, root: Path = Path("/")) -> Iterator[Finding]:
    """Firecracker creates its VM during each restore, and on this one kernel KVM then waits for a lock on cgroups."""
    if kernel != "6.1" or "favordynmods" in (root / "proc/mounts").read_text():
        return
    if (root / "sys/module/kvm/parameters/nx_huge_pages").read_text().strip() != "never":
        fix = "Run `sudo mount -o remount,favordynmods /sys/fs/cgroup`, or load kvm with nx_huge_pages=never."
        yield Finding("kernel", "warning", "Linux 6.1 is slow to create a VM, which every cold step does", fix)


def missing_protections(choice: Choice) -> dict[str, str]:
    """Each with its fix."""
    with cgroups.open_cgroup() as cgroup:
        return choice.monitor.missing_protections() | dict.fromkeys(cgroup.missing, cgroups.FIX)


def protections(missing: dict[str, str]) -> Iterator[Finding]:
    for name, (present, absent) in _PROTECTIONS.items():
        check = f"protection: {name}"
        yield Finding(check, "warning", absent, missing[name]) if name in missing else Finding(check, "ok", present)


def stored_balloons(settings: Settings, named: bool) -> Iterator[Finding]:
    """Without `named`, as for a report that is to be published, it only counts them."""
    if not os.path.exists(database := settings.data_dir / "lineage.db"):
        return
    try:
        templates, trees = with_unsafe_balloons(database)
    except (TreesearchError, DatabaseError, OSError) as error:
        yield Finding(_BALLOONS, "warning", f"they could not be looked for: {error}")
        return
    if not (templates or trees):
        yield Finding(_BALLOONS, "ok", "no template or tree has an unsafe balloon")
        return
    which = " and ".join(_counted(*each, named) for each in (("template", templates), ("tree", trees)) if each[1])
    detail = f"The guests of {which} have a balloon, through which they could take over Firecracker (CVE-2026-122192)."
    if settings.refuse_unsafe_balloon:
        yield Finding(_BALLOONS, "warning", f"{detail} They are refused.", f"{REBUILD}.")
    else:
        refusing = "Until then run no untrusted code in them, or set TREESEARCH_REFUSE_UNSAFE_BALLOON=true"
        yield Finding(_BALLOONS, "warning", detail, f"{REBUILD}. {refusing}.")


def _counted(noun: str, names: list[str], named: bool) -> str:
    count = f"{len(names)} {noun}{'s' if len(names) > 1 else ''}"
    more = [f"{len(names) - _MAX_NAMES} more"] if len(names) > _MAX_NAMES else []
    return f"{count} ({', '.join(names[:_MAX_NAMES] + more)})" if named else count
