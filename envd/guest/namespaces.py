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

from envd.guest import kernel, libc

_MS_BIND, _MS_REC = 0x1000, 0x4000
_MS_REC_PRIVATE = _MS_REC | 0x40000
_MNT_DETACH_NOFOLLOW = 2 | 8
_GETREGS, _SETREGS, _DETACH, _SYSCALL, _GETSIGINFO, _SEIZE, _INTERRUPT = 12, 13, 17, 24, 0x4202, 0x4206, 0x4207
_RAX, _RDI, _ORIG_RAX, _RIP = 10, 14, 15, 16
_UNSHARE, _CLONE_NEWNS = 272, 0x20000
_TO_BE_RESTARTED = -512, -513, -514, -516
"""What the kernel has for a result while it holds up a system call."""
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
        restore_proc()
        unmount("/proc/1/fd")  # In gVisor, envd has covered it.
        self._descriptors = os.open("/proc/1/fd", os.O_RDONLY)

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
                    self._bind(decoy, path)
                else:
                    libc.mount("tmpfs", path, "tmpfs")

    def cover_entry(self, path: str) -> None:
        """Cover a folder, even past its removal. In its parent, only the folders already there stay shared."""
        parent, name = os.path.split(path)
        status = os.stat(parent)
        for other in self._others:
            with self._inside(other), suppress(OSError), ExitStack() as stack:
                if not os.path.samestat(status, os.stat(parent)):
                    continue
                shared = [entry.path for entry in os.scandir(parent) if entry.is_dir() and entry.name != name]
                trees = {folder: stack.enter_context(_held(folder)) for folder in shared}
                libc.mount("tmpfs", parent, "tmpfs")
                os.chmod(parent, stat.S_IMODE(status.st_mode))
                os.mkdir(path)
                for folder, tree in trees.items():
                    os.mkdir(folder)
                    self._attach(tree, folder, _MS_REC)

    def pin(self, path: str) -> None:
        """The others can no longer remove or rename this folder or link."""
        if path in self._pinned:
            return
        for other in self._others:
            with self._inside(other), suppress(OSError):  # A sandboxed service's /dev may be read-only.
                if os.path.islink(path):
                    self._bind(path, path)
                elif os.path.isdir(path) and os.path.isdir("/dev"):
                    # A mount in place would stop files from being renamed into it. One on an alias does not.
                    os.makedirs(alias := "/dev/.pinned", exist_ok=True)
                    self._bind(path, alias)
                    libc.mount("tmpfs", alias, "tmpfs")
        os.lstat(path)  # It may have been removed just before.
        self._pinned.add(path)

    def _bind(self, source: str, target: str) -> None:
        """Unlike `mount`, this follows no link."""
        with _held(source) as tree:
            self._attach(tree, target)

    def _attach(self, source: int, target: str, flags: int = 0) -> None:
        """Both are named through envd's own /proc, since the others' may be anything."""
        with _held(target) as place:
            os.fchdir(self._descriptors)
            try:
                libc.mount(str(source), str(place), flags=_MS_BIND | flags)
            finally:
                os.chdir("/")

    @contextmanager
    def _inside(self, namespace: int) -> Iterator[None]:
        libc.call("setns", namespace, _CLONE_NEWNS)
        try:
            yield
        finally:
            libc.call("setns", self._own, _CLONE_NEWNS)


def unmount(path: str) -> None:
    with suppress(OSError):
        # Given a path that is no mount point, gVisor detaches the whole file system that holds it.
        while not kernel.GVISOR or _is_mount_point(path):
            libc.call("umount2", os.fsencode(path), _MNT_DETACH_NOFOLLOW)


def _is_mount_point(path: str) -> bool:
    folder, name = os.path.split(os.fsencode(path))
    listed = os.path.join(os.path.realpath(folder), name)
    for special in b"\\ \t\n":
        listed = listed.replace(bytes([special]), b"\\%03o" % special)
    with open("/proc/1/mountinfo", "rb") as mounts:
        return any(line.split(b" ")[4] == listed for line in mounts)


def _held(path: str) -> AbstractContextManager[int]:
    """A descriptor for what is there now, even if that is a link."""
    return libc.closing(os.open(path, os.O_PATH | os.O_NOFOLLOW))


def _unshare_in(pid: int) -> bool:
    """Have a waiting process take a namespace of its own, which only it can ask for. It must be root's."""
    for _ in range(100):
        try:
            with _traced(pid) as saved:
                if saved[_ORIG_RAX] >= 0 and saved[_RAX] in _TO_BE_RESTARTED:
                    # The instruction that made the call is just behind. It makes ours, and afterwards that one again.
                    saved[_RAX], saved[_ORIG_RAX], saved[_RIP] = saved[_ORIG_RAX], -1, saved[_RIP] - 2
                    call = _Registers(*saved)
                    call[_RAX], call[_RDI] = _UNSHARE, _CLONE_NEWNS
                    _ptrace(_SETREGS, pid, call)
                    _make_call(pid)
                    _ptrace(_GETREGS, pid, call)
                    return bool(call[_RAX] == 0)
        except OSError:
            break
        time.sleep(0.01)
    return False


@contextmanager
def _traced(pid: int) -> Iterator["ctypes.Array[ctypes.c_long]"]:
    """Stop it, and afterwards let it go on with these registers."""
    _ptrace(_SEIZE, pid)
    _ptrace(_INTERRUPT, pid)
    _await_stop(pid)
    _ptrace(_GETREGS, pid, saved := _Registers())
    try:
        yield saved
    finally:
        _ptrace(_SETREGS, pid, saved)
        _ptrace(_DETACH, pid)


def _make_call(pid: int) -> None:
    for _ in ("into it", "out of it"):
        _ptrace(_SYSCALL, pid)
        while _await_stop(pid) != signal.SIGTRAP:  # Another signal came first.
            _ptrace(_SYSCALL, pid)


def _await_stop(pid: int) -> int:
    """Returns the signal, which gVisor's waitid gets wrong. A process that ends instead is left for envd to reap."""
    os.waitid(os.P_PID, pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT)
    _ptrace(_GETSIGINFO, pid, details := (ctypes.c_int * 32)())
    return int(details[0])


def _ptrace(request: int, pid: int, data: object = None) -> None:
    libc.call("ptrace", request, pid, None, data)
