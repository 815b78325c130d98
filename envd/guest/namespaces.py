"""Mount namespaces, which let two processes find different things at one path.

Linux lets no process remove or rename what is a mount point in its own namespace. One in another namespace may, and the
mount then follows the file to its new name.
"""

import ctypes
import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from envd.guest import libc

_AT_FDCWD, _AT_SYMLINK_NOFOLLOW = -100, 0x100
_OPEN_TREE_CLONE = 1
_MOVE_MOUNT_F_EMPTY_PATH = 4
_MS_REC_PRIVATE = 0x4000 | 0x40000
_MNT_DETACH_NOFOLLOW = 2 | 8
_SINGLESTEP, _GETREGS, _SETREGS, _DETACH, _SEIZE, _INTERRUPT = 9, 12, 13, 17, 0x4206, 0x4207
_RAX, _RDI, _ORIG_RAX, _RIP = 10, 14, 15, 16
_UNSHARE, _CLONE_NEWNS = 272, 0x20000
_Registers = ctypes.c_long * 27


def restore_proc() -> None:
    if not os.path.exists("/proc/self"):
        os.makedirs("/proc", exist_ok=True)
        libc.mount("proc", "/proc", "proc")


def processes() -> list[int]:
    """All but envd. The kernel's threads and the dead have no program."""
    restore_proc()
    pids = [int(name) for name in os.listdir("/proc") if name.isdigit()]
    return [pid for pid in pids if pid != 1 and os.path.exists(f"/proc/{pid}/exe")]


class Split:
    """Moves envd, and so all that it starts from now on, out of the namespace of the running processes."""

    def __init__(self, keeping: int | None = None) -> None:
        """The process `keeping` comes along. If it cannot, nothing is split."""
        self._pinned: set[str] = set()
        self._others: list[int] = []
        running = [pid for pid in processes() if pid != keeping]
        if keeping and not (running and _unshare_in(keeping)):
            return
        found = {}
        for pid in running:
            with suppress(OSError):
                if (name := os.readlink(path := f"/proc/{pid}/ns/mnt")) not in found:
                    found[name] = os.open(path, os.O_RDONLY)
        self._others = list(found.values())
        libc.call("unshare", _CLONE_NEWNS)  # Or process 1 shares its root with kernel threads, and cannot move.
        self._own = os.open(f"/proc/{keeping or 1}/ns/mnt", os.O_RDONLY)
        libc.call("setns", self._own, _CLONE_NEWNS)
        libc.mount("", "/", flags=_MS_REC_PRIVATE)

    @property
    def hides(self) -> bool:
        return bool(self._others)

    def cover(self, path: str, decoy: str | None) -> None:
        """The others find the file `decoy` there or, without one, an empty folder."""
        for other in self._others:
            with self._inside(other):
                if not os.path.lexists(path):
                    continue  # A container, with files of its own.
                if decoy:
                    _bind(decoy, path)
                else:
                    libc.mount("tmpfs", path, "tmpfs")

    def pin(self, path: str) -> None:
        """The others can no longer remove or rename this folder or link."""
        if path in self._pinned:
            return
        for other in self._others:
            with self._inside(other):
                if os.path.islink(path):
                    _bind(path, path)
                elif os.path.isdir(path) and os.path.isdir("/dev"):
                    # A mount in place would stop files from being renamed into it. One on its double does not.
                    os.makedirs(double := "/dev/.pinned", exist_ok=True)
                    _bind(path, double)
                    libc.mount("tmpfs", double, "tmpfs")
        os.lstat(path)  # It may have been removed just before.
        self._pinned.add(path)

    @contextmanager
    def _inside(self, namespace: int) -> Iterator[None]:
        libc.call("setns", namespace, _CLONE_NEWNS)
        try:
            yield
        finally:
            libc.call("setns", self._own, _CLONE_NEWNS)


def unmount(path: str) -> None:
    with suppress(OSError):
        while True:
            libc.call("umount2", os.fsencode(path), _MNT_DETACH_NOFOLLOW)


def _bind(source: str, target: str) -> None:
    """Unlike `mount`, this follows no link."""
    tree = libc.call("open_tree", _AT_FDCWD, os.fsencode(source), _OPEN_TREE_CLONE | _AT_SYMLINK_NOFOLLOW)
    try:
        libc.call("move_mount", tree, b"", _AT_FDCWD, os.fsencode(target), _MOVE_MOUNT_F_EMPTY_PATH)
    finally:
        os.close(tree)


def _unshare_in(pid: int) -> bool:
    """Have a waiting process take a namespace of its own, which only it can ask for. It must be root's."""
    for _ in range(100):
        try:
            with _traced(pid) as saved:
                if saved[_ORIG_RAX] >= 0:  # It is in a system call, so the instruction that makes one is just behind.
                    call = _Registers(*saved)
                    call[_RAX], call[_RDI], call[_ORIG_RAX], call[_RIP] = _UNSHARE, _CLONE_NEWNS, -1, saved[_RIP] - 2
                    _ptrace(_SETREGS, pid, call)
                    _step(pid)
                    _ptrace(_GETREGS, pid, call)
                    return bool(call[_RAX] == 0)
        except OSError:
            break
        time.sleep(0.01)
    return False


@contextmanager
def _traced(pid: int) -> Iterator["ctypes.Array[ctypes.c_long]"]:
    """Stop it, and afterwards let it go on as it was."""
    _ptrace(_SEIZE, pid)
    _ptrace(_INTERRUPT, pid)
    _await_stop(pid)
    _ptrace(_GETREGS, pid, saved := _Registers())
    try:
        yield saved
    finally:
        _ptrace(_SETREGS, pid, saved)
        _ptrace(_DETACH, pid)


def _step(pid: int) -> None:
    _ptrace(_SINGLESTEP, pid)
    while _await_stop(pid) != signal.SIGTRAP:  # Another signal came first.
        _ptrace(_SINGLESTEP, pid)


def _await_stop(pid: int) -> int | None:
    """If it ends instead, it is left for envd's loop to reap."""
    event = os.waitid(os.P_PID, pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT)
    return event.si_status if event else None


def _ptrace(request: int, pid: int, data: object = None) -> None:
    libc.call("ptrace", request, pid, None, data)
