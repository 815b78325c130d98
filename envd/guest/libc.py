"""The system calls that Python's library lacks."""

import ctypes
import os

MS_NOSUID, MS_NODEV, MS_NOATIME, MS_MOVE = 2, 4, 1024, 8192

_libc = ctypes.CDLL(None, use_errno=True)


def mount(source: str, target: str, kind: str = "", flags: int = 0, options: str = "") -> None:
    result = _libc.mount(source.encode(), target.encode(), kind.encode(), ctypes.c_ulong(flags), options.encode())
    _checked(result, f"mount {source} on {target}")


def load_module(image: bytes) -> None:
    _checked(_libc.init_module(image, ctypes.c_ulong(len(image)), b""), "init_module")


def signal_descriptor(number: int) -> int:
    """A descriptor that is readable while that signal, which must be blocked, is pending."""
    mask = (1 << (number - 1)).to_bytes(128, "little")
    return _checked(_libc.signalfd(-1, mask, os.O_CLOEXEC | os.O_NONBLOCK), "signalfd")


def call(name: str, *arguments: object) -> int:
    """Any function that takes ints and pointers, and fails with -1."""
    return _checked(getattr(_libc, name)(*arguments), name)


def _checked(result: int, action: str) -> int:
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{action}: {os.strerror(number)}")
    return result
