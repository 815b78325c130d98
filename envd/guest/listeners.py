"""Ports on loopback whose connections go to the host, as tunnels."""

import os
import socket
from contextlib import suppress

from envd.guest import kernel, libc, loop, namespaces, redirects, tunnels
from envd.guest.operations import Waiting, operation

_SO_BINDTOIFINDEX, _NO_SUCH_INTERFACE = 62, 2**31 - 1
_TCP_REPAIR, _REPAIR_OFF_QUIETLY = 19, -1
_LISTEN = "0A"
_POLL = 0.1
_LOOPBACK: dict[int, str] = {socket.AF_INET: "127.0.0.1", socket.AF_INET6: "::1"}

_listeners: dict[int, list[socket.socket]] = {}
_incoming = loop.Waiter()
_stand_ins: dict[int, dict[int, socket.socket]] = {family: {} for family in _LOOPBACK}
"""In gVisor, by family and port: the socket that holds the port to which that one is redirected."""


@operation("listening")
def listening(ports: list[int], known: list[int] | None = None) -> Waiting[list[int]]:
    """Those of `ports` that a program listens on. With `known`, wait until they are not those."""
    namespaces.restore_proc()
    tick = loop.Waiter()
    while (found := sorted(set(ports) & set(_listening_sockets().values()))) == known:
        loop.schedule(tick.fire, _POLL)
        yield tick
    return found


@operation("listen")
def listen(ports: list[int], refuse: list[int]) -> None:
    """Take these ports from any program that listens on them. Those in `refuse` are left with no listener."""
    (_redirect if kernel.GVISOR else _disable_listeners)({*ports, *refuse})
    for port in refuse:
        for listener in _listeners.pop(port, ()):
            loop.unwatch(listener.fileno())
            listener.close()
    for port in set(ports) - _listeners.keys():
        _listeners[port] = [_listener(socket.AF_INET, port)]
        with suppress(OSError):  # The kernel may have no IPv6.
            _listeners[port].append(_listener(socket.AF_INET6, port))


@operation("accept")
def accept() -> Waiting[tuple[int, str]]:
    """Wait for a connection. Returns its port, and the name of a tunnel that the host must `hold`."""
    while True:
        for port, listeners in _listeners.items():
            for listener in listeners:
                with suppress(BlockingIOError, ConnectionAbortedError):
                    connection, _ = listener.accept()
                    with suppress(OSError):
                        connection.setsockopt(socket.IPPROTO_TCP, _TCP_REPAIR, _REPAIR_OFF_QUIETLY)
                    return port, tunnels.adopt(connection)
        yield _incoming


def _listener(family: int, port: int) -> socket.socket:
    if kernel.GVISOR:
        listener = _sharing(family, _stand_ins[family][port].getsockname()[1])
    else:
        listener = socket.socket(family, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        # A socket under repair may bind whatever else has the port, such as a connection that has only just closed.
        listener.setsockopt(socket.IPPROTO_TCP, _TCP_REPAIR, 1)
        listener.bind((_LOOPBACK[family], port))
    listener.listen(1024)
    loop.watch(listener.fileno(), _incoming.fire, loop.READABLE | loop.ON_CHANGE)
    return listener


def _listening_sockets() -> dict[str, int]:
    """The port of each, by the name that /proc gives its descriptors."""
    found: dict[str, int] = {}
    for table in ("tcp", "tcp6"):
        with suppress(OSError), open(f"/proc/net/{table}") as lines:
            rows = [line.split() for line in lines]
            found |= {f"socket:[{row[9]}]": int(row[1][-4:], 16) for row in rows if row[3] == _LISTEN}
    return found


def _disable_listeners(ports: set[int]) -> None:
    """Tie them to an interface that does not exist. The programs run on, and get no connections."""
    if not (names := {name for name, port in _listening_sockets().items() if port in ports}):
        return
    for pid in namespaces.processes():
        with suppress(OSError), open(os.pidfd_open(pid), "rb", 0) as process:
            for number in os.listdir(f"/proc/{pid}/fd"):
                with suppress(OSError):
                    if os.readlink(f"/proc/{pid}/fd/{number}") in names:
                        with socket.socket(fileno=libc.call("pidfd_getfd", process.fileno(), int(number), 0)) as theirs:
                            theirs.setsockopt(socket.SOL_SOCKET, _SO_BINDTOIFINDEX, _NO_SUCH_INTERFACE)


def _redirect(ports: set[int]) -> None:
    """gVisor lets nobody take a port from a program. So its connections are led to a port of envd's."""
    for family, held in _stand_ins.items():
        if new := ports - held.keys():
            while new:  # The kernel may pick one of `ports`, or one that is held already.
                taken = ports | {holder.getsockname()[1] for holder in held.values()}
                if (holder := _sharing(family, 0)).getsockname()[1] not in taken:
                    held[new.pop()] = holder
            redirects.install(family, {port: holder.getsockname()[1] for port, holder in held.items()})


def _sharing(family: int, port: int) -> socket.socket:
    """Its port can be bound again, by a listener that comes and goes."""
    bound = socket.socket(family, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    bound.bind((_LOOPBACK[family], port))
    return bound
