"""Where the FUSE mount goes, and who removes it.

Since 25.04, Ubuntu's AppArmor lets fusermount3 mount and unmount only in a few places, such as home folders and /tmp,
even for root. So root never uses it, and anyone else has a second place to try.
"""

import hashlib
import os
import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

_ALLOWED = Path("/tmp")  # Not $TMPDIR, which may be anywhere.
_UMOUNT = ["umount", "--lazy", "--no-canonicalize"]


def fallback_folder(mountpoint: Path) -> Path:
    """A new folder to mount on instead, to which `mountpoint` then leads."""
    folder = Path(tempfile.mkdtemp(prefix=_prefix(mountpoint), dir=_ALLOWED))
    mountpoint.rmdir()
    mountpoint.symlink_to(folder)
    return folder


def unmount(mountpoint: Path) -> None:
    """Also removes its fallback folders, which are found by name because a crash may have cost the link."""
    mounts = Path("/proc/self/mounts").read_bytes().replace(b"\\040", b" ")
    fallbacks = list(_ALLOWED.glob(f"{_prefix(mountpoint)}*")) if os.geteuid() else []
    for folder in (_real(mountpoint), *fallbacks):
        if b" %b " % os.fsencode(folder) in mounts:
            subprocess.run([*(["fusermount3", "-uzq"] if os.geteuid() else _UMOUNT), folder], check=False)
    for folder in fallbacks:
        with suppress(OSError):
            folder.rmdir()
    if os.path.islink(mountpoint):
        mountpoint.unlink(missing_ok=True)


def unmount_at_exit(folder: Path) -> subprocess.Popen[bytes]:
    """For root: a process that unmounts `folder` when this one ends, however it ends. Keep hold of the result.

    It names the mount by a descriptor, so it can never hit a later one in the same place. It must not start in
    `folder`: that waits for the mount's own threads, and Debian 12's Python stops them all while it spawns.
    """
    mount, quiet = os.open(folder, os.O_PATH), subprocess.DEVNULL
    try:
        command = ["sh", "-c", 'read -r _; exec "$@"', "sh", *_UMOUNT, f"/proc/self/fd/{mount}"]
        return subprocess.Popen(command, pass_fds=[mount], stdin=subprocess.PIPE, stdout=quiet, stderr=quiet)
    finally:
        os.close(mount)


def why_refused(mountpoint: Path) -> str:
    """The cause of a failure to mount, and its fix."""
    if not os.access("/dev/fuse", os.R_OK | os.W_OK):
        fix = "have root run `modprobe fuse; chmod 666 /dev/fuse`, or give the container it"
        return f"/dev/fuse cannot be opened; {fix}"
    if not os.geteuid():
        return f"root may not mount on {mountpoint}; in a container, add SYS_ADMIN and turn off its AppArmor profile"
    if not shutil.which("fusermount3"):
        return "fusermount3 is missing; install the package fuse3"
    return (
        f"fusermount3 refuses both {mountpoint} and {_ALLOWED}; check that it is setuid and that NoNewPrivileges is "
        "off, allow the folder in /etc/apparmor.d/local/fusermount3, or run the server as root"
    )


def _real(mountpoint: Path) -> Path:
    """As the kernel lists it. The mount itself is not touched, since it may be dead."""
    return mountpoint.parent.resolve() / mountpoint.name


def _prefix(mountpoint: Path) -> str:
    return f"treesearch-disks-{hashlib.sha256(os.fsencode(_real(mountpoint))).hexdigest()[:16]}-"
