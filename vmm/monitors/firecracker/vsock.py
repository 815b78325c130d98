"""Connecting to a port of a Firecracker guest, through the Unix socket that stands for its vsock."""

import asyncio
import logging
import socket
from collections.abc import Callable
from contextlib import ExitStack, suppress

log = logging.getLogger(__name__)

_UNUSED_PORT = 1
_TIMEOUT = 30.0
"""For a guest that answers nothing at all, as before it has loaded its driver."""


async def connect(dial: Callable[[], socket.socket | None], port: int) -> socket.socket:
    """A stream to `port`, or one that has ended if the guest did not take it.

    Before Firecracker 1.15 every process numbers its connections from the same start, and a restored guest ignores a
    request whose number it still has open. Requests are answered in order, though. So a second one follows, to an
    unused port: once that is refused, the first has had all the answer that it will get.
    """
    with ExitStack() as streams, suppress(ConnectionError, BlockingIOError):

        def request(port: int) -> socket.socket:
            if not (stream := dial()):
                raise ConnectionRefusedError
            streams.enter_context(stream).send(b"CONNECT %d\n" % port, socket.MSG_NOSIGNAL)
            return stream

        wanted, probe = request(port), request(_UNUSED_PORT)
        try:
            async with asyncio.timeout(_TIMEOUT):
                await asyncio.get_running_loop().sock_recv(probe, 1)
        except TimeoutError:
            log.debug("The guest answered no request for a connection within %g s", _TIMEOUT)
        # "OK <number>". What follows it is the guest's.
        if length := wanted.recv(64, socket.MSG_PEEK).find(b"\n") + 1:
            wanted.recv(length)
            return wanted.dup()
    ended, other_end = socket.socketpair(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    other_end.close()
    return ended
