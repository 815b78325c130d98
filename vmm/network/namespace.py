"""A network namespace with a tap in it. It has no name, so the kernel removes it with its last user."""

import fcntl
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager

from vmm import linux

TAP = "tap0"

_TUNSETIFF, _TUNSETPERSIST, _TUNSETGROUP = 0x400454CA, 0x400454CB, 0x400454CE
_IFF_TAP_NO_PI = 0x1002


def current() -> int:
    return os.open("/proc/thread-self/ns/net", os.O_RDONLY)


@contextmanager
def inside(namespace: int | None) -> Iterator[None]:
    """Put this thread in a namespace, or with None in a new one. Sockets that it opens meanwhile stay there."""
    with open(current(), "rb") as home:
        if namespace is None:
            linux.call("unshare", linux.NEW_NETWORK)
        else:
            linux.call("setns", namespace, linux.NEW_NETWORK)
        try:
            yield
        finally:
            linux.call("setns", home.fileno(), linux.NEW_NETWORK)


def open_tap(group: int | None = None) -> int:
    """The tap of this thread's namespace, made if need be. It outlives the descriptor, and `group` may open it too."""
    with open("/dev/net/tun", "r+b", buffering=0) as tap:
        fcntl.ioctl(tap, _TUNSETIFF, struct.pack("16sH22x", TAP.encode(), _IFF_TAP_NO_PI))
        fcntl.ioctl(tap, _TUNSETPERSIST, 1)
        if group is not None:
            fcntl.ioctl(tap, _TUNSETGROUP, group)
        return os.dup(tap.fileno())
