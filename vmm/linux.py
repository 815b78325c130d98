"""System calls that Python's library lacks. Each changes only the calling thread and what it goes on to spawn."""

import ctypes
import os

NEW_MOUNTS, NEW_IPC, NEW_PIDS, NEW_NETWORK = 0x20000, 0x8000000, 0x20000000, 0x40000000

_libc = ctypes.CDLL(None, use_errno=True)


def call(name: str, *arguments: int | bytes | None) -> int:
    words = (ctypes.c_ulong(each) if isinstance(each, int) else each for each in arguments)
    result: int = getattr(_libc, name)(*words)
    if result < 0:
        raise OSError(number := ctypes.get_errno(), f"{name}: {os.strerror(number)}")
    return result
