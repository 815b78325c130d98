"""System calls that Python's library lacks. None changes the state of another thread."""

import ctypes
import os
from pathlib import Path

NEW_MOUNTS, NEW_IPC, NEW_PIDS, NEW_NETWORK = 0x20000, 0x8000000, 0x20000000, 0x40000000
BIND, _RECURSIVE, _SLAVE = 0x1000, 0x4000, 0x80000
_CLOSE_ON_EXEC = 1
_PIDFD_SEND_SIGNAL = 424

_libc = ctypes.CDLL(None, use_errno=True)

Buffer = ctypes.Array[ctypes.c_char]


def call(name: str, *arguments: int | bytes | Buffer | None) -> int:
    words = (ctypes.c_ulong(each) if isinstance(each, int) else each for each in arguments)
    result: int = getattr(_libc, name)(*words)
    if result < 0:
        raise OSError(number := ctypes.get_errno(), f"{name}: {os.strerror(number)}")
    return result


def memory_file(name: str) -> int:
    """`os.memfd_create`, which conda's Pythons and many of uv's were built without."""
    return call("memfd_create", name.encode(), _CLOSE_ON_EXEC)


def signal_process(folder: Path, number: int) -> None:
    """By its folder in any /proc, even one of a namespace in which it has another id."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        call("syscall", _PIDFD_SEND_SIGNAL, descriptor, number, None, 0)
    finally:
        os.close(descriptor)


def mount(source: Path | str, target: Path | str, kind: str = "", flags: int = 0, options: str = "") -> None:
    call("mount", os.fsencode(source), os.fsencode(target), kind.encode(), flags, options.encode())


def own_mounts() -> None:
    """From now on this thread's mounts are seen by no one else, and go when it and its children do."""
    call("unshare", NEW_MOUNTS)
    mount("", "/", flags=_RECURSIVE | _SLAVE)
