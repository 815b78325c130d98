"""Takes the guest from a bare kernel to a mounted disk. It asks nothing of the disk but that it is ext4.

On a disk of zeros the guest stays bare. Restoring that snapshot over another disk is far quicker than booting on it.
"""

import os
import resource
import signal
import socket
import sys
import time
from contextlib import suppress

from envd.guest import libc

_DISK = "/dev/vda"
_HOSTNAME = "sandbox"

_MOUNTS = (
    ("proc", "/proc", libc.MS_NOSUID | libc.MS_NODEV, ""),
    ("sysfs", "/sys", libc.MS_NOSUID | libc.MS_NODEV, ""),
    ("devtmpfs", "/dev", libc.MS_NOSUID, ""),
    ("devpts", "/dev/pts", libc.MS_NOSUID, "gid=5,mode=620,ptmxmode=666"),
    ("tmpfs", "/dev/shm", libc.MS_NOSUID | libc.MS_NODEV, "mode=1777"),
)
_DEVICE_LINKS = {"fd": "", "stdin": "/0", "stdout": "/1", "stderr": "/2"}

# Background work in the kernel dirties pages, and every dirty page is stored in the next snapshot.
_QUIET = {
    "/proc/sys/kernel/watchdog": "0",
    "/proc/sys/kernel/hung_task_timeout_secs": "0",
    "/proc/sys/vm/compaction_proactiveness": "0",
    "/proc/sys/vm/dirty_writeback_centisecs": "0",
    "/proc/sys/vm/stat_interval": "3600",
    "/sys/kernel/mm/transparent_hugepage/enabled": "never",
}


def prepare_process() -> None:
    # The kernel spares process 1 every signal that it has no handler for, and commands inherit clean defaults.
    for number in (signal.SIGINT, signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.umask(0o022)
    resource.setrlimit(resource.RLIMIT_NOFILE, (8192, 524288))
    socket.sethostname(_HOSTNAME)


def prepare_guest() -> None:
    prepare_process()
    _load_drivers()
    _free_initramfs()
    mount_kernel_file_systems()
    if _disk_is_formatted():
        switch_to_disk()
        mount_kernel_file_systems()
    for path, value in _QUIET.items():
        with suppress(OSError), open(path, "w") as setting:  # A user's kernel may lack any of them.
            setting.write(value)


def _load_drivers() -> None:
    for name in sorted(os.listdir("/modules")):
        with open(f"/modules/{name}", "rb") as module:
            try:
                libc.load_module(module.read())
            except OSError as error:  # Normal for a user's kernel, which has its drivers built in.
                print(f"envd: skipped {name}: {error.strerror}")


def _free_initramfs() -> None:
    # All that envd needs is loaded by now, and must never come from the disk. Mapped files outlive their names.
    sys.path.clear()
    sys.path_importer_cache.clear()
    for folder, _, names in (*os.walk("/modules"), *os.walk("/usr")):
        for name in names:
            os.unlink(f"{folder}/{name}")


def _disk_is_formatted() -> bool:
    deadline = time.monotonic() + 10
    while not os.path.exists(_DISK):
        if time.monotonic() > deadline:
            sys.exit(f"envd: there is no {_DISK}. The kernel needs ACPI, virtio-mmio and virtio-blk.")
        time.sleep(0.01)
    with open(_DISK, "rb") as disk:  # Closing it drops what the kernel has cached of it.
        return any(disk.read(2048))


def switch_to_disk() -> None:
    os.mkdir("/disk")
    try:  # Without both options, ext4 starts a thread that works in the background.
        libc.mount(_DISK, "/disk", "ext4", libc.MS_NOATIME, "noinit_itable,no_prefetch_block_bitmaps")
    except OSError:  # Kernels before 5.13 neither know nor need the second.
        libc.mount(_DISK, "/disk", "ext4", libc.MS_NOATIME, "noinit_itable")
    os.chdir("/disk")
    libc.mount(".", "/", flags=libc.MS_MOVE)
    os.chroot(".")
    os.chdir("/")


def mount_kernel_file_systems() -> None:
    for kind, target, flags, options in _MOUNTS:
        os.makedirs(target, exist_ok=True)
        libc.mount(kind, target, kind, flags, options)
    link_devices()
    if not os.path.lexists("/tmp"):
        os.mkdir("/tmp")
        os.chmod("/tmp", 0o1777)


def link_devices() -> None:
    for name, suffix in _DEVICE_LINKS.items():
        with suppress(FileExistsError):  # Every mount of devtmpfs shows the same files.
            os.symlink(f"/proc/self/fd{suffix}", f"/dev/{name}")
