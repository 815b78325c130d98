"""Firecracker under its jailer."""

import os
import shutil
import stat
import subprocess
from contextlib import ExitStack
from pathlib import Path

from storage import linux
from vmm.confinement import netns, users
from vmm.machine import LaunchConfig

DISK, IMAGE = "disk", "image"
FIX = "Run the server as root, with the release's jailer in the same folder as Firecracker."
_ID = "guest"


def jailer_for(firecracker: Path) -> Path | None:
    """None if there is none, or if this server cannot use it."""
    real = firecracker.resolve()
    found = "firecracker" in real.name and shutil.which(real.with_name(real.name.replace("firecracker", "jailer")))
    return Path(found) if found and users.can_drop() else None


def build(launch: LaunchConfig, firecracker: Path) -> Path:
    """Move this thread into namespaces of its own for good, and return a root, in memory, that only it can see."""
    assert isinstance(launch.disk, Path)
    netns.enter(launch.network)
    os.close(netns.open_tap(users.GROUP))
    linux.own_mounts()
    linux.mount("tmpfs", launch.folder, "tmpfs", options="mode=700,size=100%")
    root = launch.folder / firecracker.resolve().name / _ID / "root"
    root.mkdir(parents=True)
    for name, file, mode in ((DISK, launch.disk, 0o666), (IMAGE, launch.image, 0o644)):
        if file.is_block_device():
            # The host's node is in sight of every user, so it must keep its mode. This tmpfs allows devices.
            os.mknod(root / name, stat.S_IFBLK, file.stat().st_rdev)
        else:
            (root / name).touch()
            linux.mount(file, root / name, flags=linux.BIND)
        users.grant(root / name, mode)
    return root


def command(launch: LaunchConfig, jailer: Path, firecracker: Path, held: ExitStack) -> list[str]:
    """What this thread must spawn next. Firecracker's own arguments follow it."""
    # The jailer changes user, which undoes a parent-death signal. So it runs in a PID namespace, whose processes
    # the kernel kills when the first one ends, and the first one ends when the server's end of its pipe closes.
    linux.call("unshare", linux.NEW_PIDS | linux.NEW_IPC)
    pipe, quiet = subprocess.PIPE, subprocess.DEVNULL
    first = subprocess.Popen(
        ["cat"], stdin=pipe, stdout=quiet, stderr=quiet, cwd=launch.folder, env={}, start_new_session=True
    )
    held.enter_context(first)
    options = {
        "--id": _ID,
        "--exec-file": firecracker,
        "--uid": users.user(),
        "--gid": users.GROUP,
        "--chroot-base-dir": launch.folder,
    }
    return [str(jailer), *(str(word) for option in options.items() for word in option), "--"]
