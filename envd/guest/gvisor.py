"""Takes a gVisor sandbox from runsc's start to what a VM is after its boot."""

import _locale
import ctypes
import fcntl
import os
import signal
import struct
import sys
from contextlib import suppress

import msgpack

from envd.guest import boot, files, libc, namespaces, network
from envd.protocol import GVISOR_FOLDER

_SET_SECCOMP, _FILTER = 22, 2
_LOAD, _IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_ALLOW, _SUCCEED_WITHOUT_EFFECT = 0x7FFF0000, 0x00050000
_NUMBER, _ARGUMENTS = 0, 16
_SIGNAL_ARGUMENT = {62: 1, 200: 1, 129: 1, 234: 2, 297: 2}
"""Of kill, tkill, rt_sigqueueinfo, tgkill and rt_tgsigqueueinfo. The first argument of each is the target."""


def prepare_guest() -> tuple[int, int]:
    """Returns the descriptors that lead from the host and to it."""
    boot.prepare_process()
    streams = _take_streams()
    _ignore_signals()
    namespaces.unmount(os.path.realpath("/tmp"))  # runsc covers an empty one, and a VM has it on the disk.
    _remove_own_files()
    boot.link_devices()
    with suppress(OSError):
        network.write_resolv_conf()
    return streams


def _take_streams() -> tuple[int, int]:
    streams = fcntl.fcntl(0, fcntl.F_DUPFD_CLOEXEC, 3), fcntl.fcntl(1, fcntl.F_DUPFD_CLOEXEC, 3)
    for stream in streams:
        os.set_blocking(stream, False)
    with libc.closing(os.open("/dev/null", os.O_RDONLY)) as nothing:
        os.dup2(nothing, 0)
    os.dup2(2, 1)
    # Unlike a VM's serial port, a pipe can be opened again through /proc. Images made for Docker log to /proc/1/fd/1.
    for folder in ("/proc/1/fd", "/proc/1/task/1/fd"):
        libc.mount("tmpfs", folder, "tmpfs", options="mode=555")
        for number in range(3):
            os.symlink("/dev/null", f"{folder}/{number}")
    return streams


def _ignore_signals() -> None:
    """gVisor does not spare process 1 as Linux does. Most signals can be blocked, and the other two are never sent."""
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    libc.call("syscall", 14, signal.SIG_BLOCK, b"\xff" * 8, None, 8)  # The C library keeps two signals from the mask.
    program = []
    for call, argument in _SIGNAL_ARGUMENT.items():
        program += [
            (_LOAD, 0, 0, _NUMBER),
            (_IF_EQUAL, 0, 6, call),
            (_LOAD, 0, 0, _ARGUMENTS),
            (_IF_EQUAL, 0, 4, 1),
            (_LOAD, 0, 0, _ARGUMENTS + 8 * argument),
            (_IF_EQUAL, 1, 0, signal.SIGKILL),
            (_IF_EQUAL, 0, 1, signal.SIGSTOP),
            (_RETURN, 0, 0, _SUCCEED_WITHOUT_EFFECT),
        ]
    program.append((_RETURN, 0, 0, _ALLOW))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *instruction) for instruction in program))
    libc.call("prctl", _SET_SECCOMP, _FILTER, struct.pack("HP", len(program), ctypes.addressof(code)))


def _remove_own_files() -> None:
    with open(f"{GVISOR_FOLDER}/special", "rb") as listing:
        _make_special_files(msgpack.unpackb(listing.read()))
    _locale.setlocale(_locale.LC_ALL, "C")  # Python has mapped the template's, which a command may cut short.
    sys.path.clear()
    sys.path_importer_cache.clear()
    root = os.stat("/")
    files.remove_tree(GVISOR_FOLDER)
    os.utime("/", ns=(root.st_atime_ns, root.st_mtime_ns))


def _make_special_files(inodes: list[list[bytes]]) -> None:
    """gVisor cannot open, change or move a FIFO, socket or device of the image, so each is made again in memory."""
    for first, *others in inodes:
        with suppress(OSError):  # It may lie under a mount.
            status = os.lstat(first)
            os.unlink(first)
            os.mknod(first, status.st_mode, status.st_rdev)
            os.chown(first, status.st_uid, status.st_gid)
            os.chmod(first, status.st_mode)
            os.utime(first, ns=(status.st_atime_ns, status.st_mtime_ns))
            for other in others:
                os.unlink(other)
                os.link(first, other)
