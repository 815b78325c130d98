"""While envd has nothing in hand, shortcut.c waits in its place. This takes over from wherever that stops."""

import ctypes

import msgpack

from envd.guest import children, commands, defaults, loop
from envd.guest.server import Dispatcher
from envd.guest.transport import SerialTransport

LIBRARY = "/usr/lib/shortcut.so"
_REPORT_BYTES = 1 << 18


class Shortcut:
    def __init__(self, library: ctypes.CDLL, link: SerialTransport, server: Dispatcher, signals: int) -> None:
        self._link, self._server = link, server
        library.set_up(loop.descriptor(), signals, link.descriptor, server.entropy.device)
        self._serve = library.serve
        self._report = ctypes.create_string_buffer(_REPORT_BYTES)

    def wait(self, deadline: float) -> bool:
        """Returns whether it did."""
        if not (self._link.quiet and self._server.idle and (setting := defaults.for_root())):
            return False
        size = self._serve(self._report, self._server.epoch, self._server.newest, *setting, ctypes.c_double(deadline))
        self._take_over(*msgpack.unpackb(self._report[:size]))
        return True

    def _take_over(
        self,
        epoch: bytes | None,
        answered: tuple[int, bytes] | None,
        running: tuple[int, int, int, float, float, list[tuple[int, bytes]]] | None,
        unsent: bytes,
        unread: bytes,
    ) -> None:
        if epoch:
            self._server.begin(epoch, waiting=[])
        if answered:
            self._server.remember(*answered)
        if running:
            self._server.start(running[0], commands.adopt(*running[1:]))
        self._link.take_over(unsent, unread)
        children.reap()
