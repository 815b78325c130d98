"""QEMU's confinement, of which each host allows a different part."""

import os
import stat
import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from storage import linux
from vmm.confinement import landlock, users
from vmm.process import TIMEOUT, tethered

FIXES = {
    "user": "Run the server as root (in a container, with SYS_PTRACE), and install QEMU where any user can run it.",
    "network": "Run the server as root (in a container, with SYS_ADMIN), or allow user namespaces.",
    "files": "Use Linux 5.13 or later, with Landlock among its security modules.",
}

_SYSTEM = (
    *("/usr", "/bin", "/lib", "/lib64", "/nix/store", "/etc/ld.so.cache"),
    *("/proc/sys/kernel/cap_last_cap", "/sys/devices/system/cpu", "/dev/urandom"),
)
_BESIDE_PROGRAM = "bin", "lib", "lib64", "libexec", "share/qemu"
_KVM, _NULL = Path("/dev/kvm"), Path("/dev/null")


@dataclass(frozen=True)
class QemuJail:
    program: Path
    kvm: bool
    protections: frozenset[str]
    """Those of `FIXES` that it has."""

    def enter(self, command: Sequence[str], files: Sequence[Path] = ()) -> list[str]:
        """Confine this thread for good, and return what it must spawn to run `command` with only `files` to write."""
        prefix, credentials = [], []
        if "network" in self.protections and os.geteuid():
            prefix = ["unshare", "--user", "--net", "--ipc"]
        elif "network" in self.protections:
            linux.call("unshare", linux.NEW_NETWORK | linux.NEW_IPC)
        if "user" in self.protections:
            credentials = [f"--reuid={users.user()}", f"--regid={users.GROUP}", "--clear-groups"]
            for file in files:
                users.grant(file, 0o666)
            if self.kvm and not _KVM.stat().st_mode & stat.S_IWOTH:
                _own_devices()
        if "files" in self.protections:
            readable = [*map(Path, _SYSTEM), *(self.program.parents[1] / name for name in _BESIDE_PROGRAM)]
            landlock.restrict(readable, [*files, _NULL, *[_KVM] * self.kvm])
        return [*prefix, *tethered(command, ["--no-new-privs", *credentials])]

    def run(self, command: Sequence[str], files: Sequence[Path] = ()) -> subprocess.CompletedProcess[bytes]:
        """Blocks."""

        def confined() -> subprocess.CompletedProcess[bytes]:
            return subprocess.run(self.enter(command, files), capture_output=True, timeout=TIMEOUT)

        with ThreadPoolExecutor(1) as throwaway:
            return throwaway.submit(confined).result()


@cache
def strongest(program: Path, kvm: bool) -> QemuJail:
    """With every protection that `program` really starts under. Blocks."""
    possible = [protection for protection in FIXES if protection != "user" or users.can_drop()]
    if _works(jail := QemuJail(program, kvm, frozenset(possible))):
        return jail
    jail = replace(jail, protections=frozenset())
    for protection in possible:
        if _works(stronger := replace(jail, protections=jail.protections | {protection})):
            jail = stronger
    return jail


def _works(jail: QemuJail) -> bool:
    try:
        return jail.run([str(jail.program), "--version"]).returncode == 0
    except OSError:
        return False


def _own_devices() -> None:
    """A /dev in which the monitor's user may open KVM, without opening the host's to anyone."""
    devices = {path: path.stat().st_rdev for path in (_KVM, _NULL, Path("/dev/urandom"))}
    linux.own_mounts()
    linux.mount("tmpfs", "/dev", "tmpfs", options="mode=755")
    for path, number in devices.items():
        os.mknod(path, stat.S_IFCHR, number)
        path.chmod(0o666)
