"""What Python's library lacks: some system calls, and a way to close a descriptor with `with`."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager

MS_NOSUID, MS_NODEV, MS_NOATIME, MS_MOVE = 2, 4, 1024, 8192

_libc = ctypes.CDLL(None, use_errno=True)


def call(name: str, *arguments: object, subject: str = "") -> int:
    """Any function that takes ints and pointers, and fails with -1. An error names `subject`, or else the function."""
    result: int = getattr(_libc, name)(*arguments)
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{subject or name}: {os.strerror(number)}")
    return result


@contextmanager
def closing(descriptor: int) -> Iterator[int]:
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def mount(source: str, target: str, kind: str = "", flags: int = 0, options: str = "") -> None:
    arguments = source.encode(), target.encode(), kind.encode(), ctypes.c_ulong(flags), options.encode()
    call("mount", *arguments, subject=f"mount {source} on {target}")


def load_module(image: bytes) -> None:
    call("init_module", image, ctypes.c_ulong(len(image)), b"")


def signal_descriptor(number: int) -> int:
    """A descriptor that is readable while that signal, which must be blocked, is pending."""
    mask = (1 << (number - 1)).to_bytes(128, "little")
    return call("signalfd", -1, mask, os.O_CLOEXEC | os.O_NONBLOCK)
