"""The disk of the `base` template."""

import os
from pathlib import Path

from vmm import x86
from vmm.bootimage import debian, tools
from vmm.bootimage.cache import Progress, cached
from vmm.machine import MachineConfig

_CUSTOMIZE = r"""
set -e
chroot "$1" /usr/sbin/useradd --create-home --uid 1000 --shell /bin/bash --groups sudo user
cd "$1"
echo 'user ALL=(ALL:ALL) NOPASSWD: ALL' > etc/sudoers.d/user
chmod 440 etc/sudoers.d/user
rm -f etc/hostname etc/resolv.conf  # These were copied from the host.
echo sandbox > etc/hostname
: > etc/resolv.conf
printf '127.0.0.1 localhost\n127.0.1.1 sandbox\n::1 localhost ip6-localhost ip6-loopback\n' > etc/hosts
"""

_BOOTSTRAP = (
    "--variant=apt",
    "--include=ca-certificates,git,passwd,procps,python-is-python3,python3,python3-pytest,sudo",
    "--dpkgopt=path-exclude=/usr/share/doc/*",
    "--dpkgopt=path-include=/usr/share/doc/*/copyright",
    "--dpkgopt=path-exclude=/usr/share/locale/*",
    f"--customize-hook={_CUSTOMIZE}",
)

# No journal: a snapshot holds the memory too, so the file system never sees a crash, and a journal would only add to
# every delta. Discarding tells mke2fs that the inode tables are zeros, so neither it nor the guest writes them.
_MKE2FS_OPTIONS = "-q -F -t ext4 -b 4096 -m 0 -O ^has_journal -E discard,root_owner=0:0"
_FORMAT = f"""
set -e
tar -xpf "$1" -C "$2" --numeric-owner --exclude='./dev/*'
"$3" {_MKE2FS_OPTIONS} -d "$2" "$4"
"""


def base_disk(cache: Path, progress: Progress, extra: tuple[str, ...] = ()) -> Path:
    """A sparse, raw ext4 image, with any `extra` packages. Never write to it: it is shared."""
    options = (*_BOOTSTRAP, *(f"--include={package}" for package in extra))
    size = MachineConfig().disk_mib << 20

    def build(disk: Path) -> None:
        mke2fs = tools.find("mke2fs", "e2fsprogs")
        as_root = [tools.find("fakeroot", "fakeroot")] if os.geteuid() else []
        archive, root = disk.with_suffix(".tar"), disk.with_suffix(".root")
        debian.bootstrap(archive, options, "Base disk", progress)
        progress("Base disk: making the file system")
        root.mkdir()
        with disk.open("wb") as file:
            file.truncate(size)
        tools.run([*as_root, "sh", "-c", _FORMAT, "sh", archive, root, mke2fs, disk])

    return cached(cache, "disk", (debian.SUITE, x86.DEBIAN_ARCHITECTURE, options, _FORMAT, size), build, progress)


def blank_disk(disk: Path, size: int) -> None:
    """An empty file system like the base disk's, in a new sparse file."""
    with disk.open("wb") as file:
        file.truncate(size)
    options = _MKE2FS_OPTIONS.split()
    tools.run([tools.find("mke2fs", "e2fsprogs"), *options, disk], "Check that the temporary folder has room.")
