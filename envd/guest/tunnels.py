"""Connections from the host to the guest's own sockets, which need no network.

envd buffers nothing that it receives: it reads only when asked, so a slow host holds the sender up.
"""

import errno
import os
import socket
from contextlib import suppress

from envd.guest import keepalive, loop
from envd.guest.operations import Waiting, operation
from envd.protocol import Refused

_MAX_READ = 1 << 18
_MAX_TUNNELS = 1024

_tunnels: dict[str, "Tunnel"] = {}


class Tunnel:
    def __init__(self, connection: socket.socket, changed: loop.Waiter | None = None) -> None:
        self.name = os.urandom(8).hex()
        self.socket = connection
        self.changed = changed or loop.Waiter()
        _tunnels[self.name] = self

    @classmethod
    def of(cls, accepted: socket.socket, changed: loop.Waiter | None = None) -> "Tunnel":
        accepted.setblocking(False)
        accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        tunnel = cls(accepted, changed)
        tunnel.watch()
        return tunnel

    def connect(self, address: tuple[str, int] | str) -> Waiting[None]:
        failure = self.socket.connect_ex(address)
        self.watch()
        if failure == errno.EINPROGRESS:
            yield self.changed
            failure = self.socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        if failure:
            raise OSError(failure, os.strerror(failure))
        if self.socket.family != socket.AF_UNIX:
            self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def watch(self) -> None:
        loop.watch(self.socket.fileno(), self.changed.fire, loop.READABLE | loop.WRITABLE | loop.ON_CHANGE)

    def close(self) -> None:
        del _tunnels[self.name]
        loop.unwatch(self.socket.fileno())
        self.socket.close()
        self.changed.fire()


@operation("connect")
def connect(to: int | str) -> Waiting[str]:
    """`to` is a TCP port on loopback or the name of an abstract Unix socket. The host must `hold` the result."""
    if len(_tunnels) >= _MAX_TUNNELS:
        raise Refused("EMFILE", f"a sandbox takes at most {_MAX_TUNNELS} connections at once")
    if isinstance(to, str):
        return (yield from _open(socket.AF_UNIX, f"\0{to}"))
    try:
        return (yield from _open(socket.AF_INET, ("127.0.0.1", to)))
    except ConnectionRefusedError:
        with suppress(OSError):  # A server that listens on "localhost" may have taken only this address.
            return (yield from _open(socket.AF_INET6, ("::1", to)))
        raise


@operation("send")
def send(name: str, data: bytes) -> Waiting[None]:
    tunnel, rest = _find(name), memoryview(data)
    while rest:
        try:
            rest = rest[tunnel.socket.send(rest, socket.MSG_NOSIGNAL) :]
        except BlockingIOError:
            yield tunnel.changed


@operation("receive")
def receive(name: str) -> Waiting[bytes]:
    """Wait for data. None of it means that the other end has closed."""
    tunnel = _find(name)
    while True:
        try:
            return tunnel.socket.recv(_MAX_READ)
        except BlockingIOError:
            yield tunnel.changed


@operation("shutdown")
def shutdown(name: str) -> None:
    """Tell the other end that no more will be sent. It can still answer."""
    _find(name).socket.shutdown(socket.SHUT_WR)


def adopt(connection: socket.socket) -> str:
    """A tunnel for a TCP connection that was accepted."""
    tunnel = Tunnel.of(connection)
    keepalive.register(tunnel.name, tunnel.close)
    return tunnel.name


def _open(family: int, address: tuple[str, int] | str) -> Waiting[str]:
    tunnel = Tunnel(socket.socket(family, socket.SOCK_STREAM | socket.SOCK_NONBLOCK))
    try:
        yield from tunnel.connect(address)
    except BaseException:
        tunnel.close()
        raise
    keepalive.register(tunnel.name, tunnel.close)
    return tunnel.name


def _find(name: str) -> Tunnel:
    if name not in _tunnels:
        raise Refused("EPIPE", "the connection is closed")
    return _tunnels[name]
