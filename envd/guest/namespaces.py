"""Mount namespaces, which let two processes find different things at one path.

Linux lets no process remove or rename what is a mount point in its own namespace. One in another namespace may, and the
mount then follows the file to its new name.
"""

import ctypes
import os
import signal
import stat
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress

from envd.guest import libc

_AT_FDCWD, _AT_SYMLINK_NOFOLLOW, _AT_RECURSIVE = -100, 0x100, 0x8000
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


class MountNamespaceSplit:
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
            with ExitStack() as stack:
                tree = stack.enter_context(_cloned(decoy)) if decoy else None  # They may have a /dev of their own.
                stack.enter_context(self._inside(other))
                if not os.path.lexists(path):
                    continue  # A container, with files of its own.
                if tree is None:
                    libc.mount("tmpfs", path, "tmpfs")
                else:
                    _attach(tree, path)

    def cover_entry(self, path: str) -> None:
        """Cover a folder, even past its removal. In its parent, only the folders already there stay shared."""
        parent, name = os.path.split(path)
        status = os.stat(parent)
        for other in self._others:
            with self._inside(other), suppress(OSError), ExitStack() as stack:
                if not os.path.samestat(status, os.stat(parent)):
                    continue
                shared = [entry.path for entry in os.scandir(parent) if entry.is_dir() and entry.name != name]
                trees = {folder: stack.enter_context(_cloned(folder, _AT_RECURSIVE)) for folder in shared}
                libc.mount("tmpfs", parent, "tmpfs")
                os.chmod(parent, stat.S_IMODE(status.st_mode))
                os.mkdir(path)
                for folder, tree in trees.items():
                    os.mkdir(folder)
                    _attach(tree, folder)

    def pin(self, path: str) -> None:
        """The others can no longer remove or rename this folder or link."""
        if path in self._pinned:
            return
        for other in self._others:
            with self._inside(other), suppress(OSError):  # A sandboxed service's /dev may be read-only.
                if os.path.islink(path):
                    _bind(path, path)
                elif os.path.isdir(path) and os.path.isdir("/dev"):
                    # A mount in place would stop files from being renamed into it. One on an alias does not.
                    os.makedirs(alias := "/dev/.pinned", exist_ok=True)
                    _bind(path, alias)
                    libc.mount("tmpfs", alias, "tmpfs")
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
    with _cloned(source) as tree:
        _attach(tree, target)


def _cloned(path: str, flags: int = 0) -> AbstractContextManager[int]:
    """A mount of it that is not attached anywhere yet."""
    flags |= _OPEN_TREE_CLONE | _AT_SYMLINK_NOFOLLOW
    return libc.closing(libc.call("open_tree", _AT_FDCWD, os.fsencode(path), flags))


def _attach(tree: int, target: str) -> None:
    libc.call("move_mount", tree, b"", _AT_FDCWD, os.fsencode(target), _MOVE_MOUNT_F_EMPTY_PATH)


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
