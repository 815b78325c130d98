"""Limits on each monitor's CPU, memory and threads, under cgroups v1 or v2."""

import errno
import os
import subprocess
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from vmm.machine import MachineConfig

CONTROLLERS = "cpu", "memory", "pids"
FIX = "Run the server as root with /sys/fs/cgroup writable, or in a cgroup that is delegated to its user."

_PERIOD = 100_000
_MONITOR_MIB, _TRANSLATIONS_MIB = 256, 1024
_MONITOR_THREADS = 128

# A cgroup outlives its processes. This waits for the server's end, however it comes, and then for the monitors'.
_CLEANUP_SCRIPT = """
read -r _
for home; do
    tries=600
    while [ -d "$home" ] && [ $((tries -= 1)) -gt 0 ]; do find "$home" -depth -type d -delete || sleep 0.1; done
done
"""


@dataclass(frozen=True)
class Cgroup:
    folders: dict[str, Path]
    """By controller. Under v2 they are all one folder."""

    @property
    def missing(self) -> list[str]:
        return [controller for controller in CONTROLLERS if controller not in self.folders]

    def child(self) -> "Cgroup":
        name = uuid.uuid4().hex
        return Cgroup({controller: folder / name for controller, folder in self.folders.items()})

    def make(self, machine_config: MachineConfig, emulated: bool) -> None:
        """For a monitor. It gets twice the guest's memory, since a capture may dump it all to a file in memory."""
        memory_mib = 2 * machine_config.memory_mib + _TRANSLATIONS_MIB * emulated
        self.make_with(machine_config.vcpus, memory_mib, threads=machine_config.vcpus)

    def make_with(self, cores: int, memory_mib: int, threads: int) -> None:
        """That much for a guest. The program that runs it gets a core, memory and threads of its own besides."""
        quota, memory = (cores + 1) * _PERIOD, (memory_mib + _MONITOR_MIB) << 20
        for folder in set(self.folders.values()):
            folder.mkdir()
        self._set("memory", {"memory.max": memory, "memory.limit_in_bytes": memory})
        self._set("pids", {"pids.max": threads + _MONITOR_THREADS})
        try:
            self._set("cpu", {"cpu.max": f"{quota} {_PERIOD}", "cpu.cfs_quota_us": quota})
        except OSError as error:
            if error.errno != errno.EINVAL:  # v1 refuses a quota above that of a parent, which then holds instead.
                raise

    def admit(self, pid: int) -> None:
        with suppress(ProcessLookupError):  # Its console will say why it ended.
            for folder in set(self.folders.values()):
                (folder / "cgroup.procs").write_text(str(pid))

    def remove(self) -> None:
        for folder in set(self.folders.values()):
            with suppress(OSError):  # The clean-up script gets whatever is left.
                folder.rmdir()

    def _set(self, controller: str, values: dict[str, object]) -> None:
        """Whichever of the files this version has."""
        for name, value in values.items():
            if controller in self.folders and (file := self.folders[controller] / name).exists():
                file.write_text(str(value))


@contextmanager
def open_cgroup() -> Iterator[Cgroup]:
    """The parent of one server's monitors, with the controllers that the host lets it have. Blocks."""
    name = f"treesearch-{os.getpid()}-{uuid.uuid4().hex[:8]}"
    wanted = {controller: parent / name for controller, parent in _parents().items()}
    command, quiet = ["sh", "-c", _CLEANUP_SCRIPT, "sh", *map(str, wanted.values())], subprocess.DEVNULL
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, env={}, start_new_session=True):
        made = {}
        for controller, folder in wanted.items():
            with suppress(OSError):
                folder.mkdir(exist_ok=True)
                if (folder / "cgroup.subtree_control").exists():
                    (folder / "cgroup.subtree_control").write_text(f"+{controller}")
                made[controller] = folder
        # Or on a busy host all the guests together would get the share of one thread.
        cores, parent = min(os.cpu_count() or 1, 100), Cgroup(made)
        parent._set("cpu", {"cpu.weight": 100 * cores, "cpu.shares": 1024 * cores})
        yield parent


def memory_limit() -> int:
    """The most that this process and its children may have: the host's memory, or a container's or a job's share."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for _, own, top in _own_cgroups():
        for folder in (each for each in (own, *own.parents) if each.is_relative_to(top)):
            for name in ("memory.max", "memory.limit_in_bytes"):
                with suppress(OSError, ValueError):  # It has no such file, or that says "max".
                    limits.append(int((folder / name).read_text()))
    return min(limits)


def _own_cgroups() -> Iterator[tuple[set[str] | None, Path, Path]]:
    """In each hierarchy: its controllers, or None under v2; this process's folder; and the topmost one."""
    mounts = [line.split() for line in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines()]
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, listed, path = line.split(":", 2)
        for _, _, _, root, mountpoint, *_, kind, _, options in mounts:
            if not (kind.startswith("cgroup") and Path(path).is_relative_to(root)):
                continue
            own = Path(mountpoint, Path(path).relative_to(root))
            if kind == "cgroup" and (controllers := {*CONTROLLERS} & {*listed.split(",")} & {*options.split(",")}):
                yield controllers, own, Path(mountpoint)
            elif kind != "cgroup" and not listed:
                yield None, own, Path(mountpoint)


def _parents() -> dict[str, Path]:
    """Where each controller allows new cgroups, within whatever limits the server itself is under."""
    parents: dict[str, Path] = {}
    for controllers, own, top in _own_cgroups():
        parents |= dict.fromkeys(controllers, own) if controllers else _v2_parents(own, top)
    return parents


def _v2_parents(folder: Path, top: Path) -> dict[str, Path]:
    """v2 limits children only of a cgroup with no processes, so use the parent, unless that escapes a limit."""
    if folder != top and not _limited(folder):
        folder = folder.parent
    try:
        offered = {*CONTROLLERS} & {*(folder / "cgroup.controllers").read_text().split()}
        if off := offered - {*(folder / "cgroup.subtree_control").read_text().split()}:
            (folder / "cgroup.subtree_control").write_text(" ".join(f"+{controller}" for controller in off))
    except OSError:
        return {}
    return dict.fromkeys(offered, folder)


def _limited(folder: Path) -> bool:
    files = [folder / name for name in ("memory.max", "cpu.max")]
    return any(file.exists() and not file.read_text().startswith("max") for file in files)
