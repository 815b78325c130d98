"""A network namespace with a tap in it. It has no name, so the kernel removes it with its last user."""

import fcntl
import os
import struct
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from storage import linux

TAP, TUN = "tap0", "/dev/net/tun"

_TUNSETIFF, _TUNSETPERSIST, _TUNSETGROUP = 0x400454CA, 0x400454CB, 0x400454CE
_IFF_TAP_NO_PI = 0x1002
_NS_GET_USERNS = 0xB701


def current() -> int:
    return os.open("/proc/thread-self/ns/net", os.O_RDONLY)


def enter(namespace: int | None) -> None:
    """Put this thread in a namespace, or with None in a new one."""
    if namespace is None:
        linux.call("unshare", linux.NEW_NETWORK)
    else:
        linux.call("setns", namespace, linux.NEW_NETWORK)


@contextmanager
def inside(namespace: int | None) -> Iterator[None]:
    """`enter` it for the block. Sockets that are opened meanwhile stay there."""
    with open(current(), "rb") as original:
        enter(namespace)
        try:
            yield
        finally:
            enter(original.fileno())


def open_tap(group: int | None = None) -> int:
    """The tap of this thread's namespace, made if need be. It outlives the descriptor, and `group` may open it too."""
    with open(TUN, "r+b", buffering=0) as tap:
        attach(tap.fileno())
        fcntl.ioctl(tap, _TUNSETPERSIST, 1)
        if group is not None:
            fcntl.ioctl(tap, _TUNSETGROUP, group)
        return os.dup(tap.fileno())


def attach(tun: int) -> None:
    """Make `tun` a descriptor of the tap of the namespace that it was opened in."""
    fcntl.ioctl(tun, _TUNSETIFF, struct.pack("16sH22x", TAP.encode(), _IFF_TAP_NO_PI))


def join(namespace: int, held: ExitStack) -> list[str]:
    """What must precede the command that this thread spawns next, for that to run in a namespace."""
    # In a further user namespace, it can use the tap but can change no rule and enter no other guest's namespace.
    return [*prefix, "unshare", "--user"] if (prefix := join_as_root(namespace, held)) else []


def join_as_root(namespace: int, held: ExitStack) -> list[str]:
    """The same, for a command that gives its privileges up by itself."""
    if not os.geteuid():
        enter(namespace)
        return []
    held.callback(os.close, user_namespace := owner(namespace))
    return [*as_owner(user_namespace), f"--net={path(namespace)}"]


def owner(namespace: int) -> int:
    """The user namespace that has privileges over it."""
    return fcntl.ioctl(namespace, _NS_GET_USERNS)


def as_owner(user_namespace: int) -> list[str]:
    return ["nsenter", "--preserve-credentials", f"--user={path(user_namespace)}"]


def path(descriptor: int) -> str:
    return f"/proc/{os.getpid()}/fd/{descriptor}"
