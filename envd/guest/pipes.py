"""envd's ends of a child's standard streams. Each class owns its descriptor."""

import os
import select
from collections.abc import Callable

from envd.guest import loop
from envd.guest.operations import Waiting
from envd.protocol import MAX_MESSAGE, Refused

_CHUNK = 1 << 16
_LARGEST_PIPE = 1 << 20


class PipeReader:
    """Passes on what a child writes."""

    def __init__(self, descriptor: int, sink: Callable[[bytes], None]) -> None:
        self._descriptor = descriptor
        self._sink: Callable[[bytes], None] | None = sink
        self._open = True
        os.set_blocking(descriptor, False)
        self.resume()

    def pause(self) -> None:
        if self._open:
            loop.unwatch(self._descriptor)

    def resume(self) -> None:
        if self._open:
            loop.watch(self._descriptor, self._read)

    def drain(self) -> None:
        """Pass on what is already written."""
        budget = _LARGEST_PIPE
        while self._open and budget > 0 and (count := self._read()):
            budget -= count

    def finish(self) -> None:
        """Drain it, then discard the rest, so that a lingering writer neither blocks nor dies."""
        self.drain()
        self._sink = None
        self.resume()

    def _read(self) -> int:
        try:
            data = self._take()
        except BlockingIOError:
            return 0
        except OSError:  # How a terminal reports its end.
            data = b""
        if not data:
            self.pause()
            self._open = False
            os.close(self._descriptor)
        elif self._sink:
            self._sink(data)
        return len(data)

    def _take(self) -> bytes:
        return os.read(self._descriptor, _CHUNK)


class TerminalReader(PipeReader):
    def _take(self) -> bytes:
        """In gVisor, a terminal that every program has closed polls as hung up, but never reads as ended."""
        (poller := select.poll()).register(self._descriptor, 0)
        hung_up = poller.poll(0)
        try:
            return super()._take()
        except BlockingIOError:
            if hung_up:
                return b""
            raise


class PipeWriter:
    """Feeds a child, in order, as fast as it reads."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._unsent = bytearray()
        self._written = 0
        self._progress = loop.Waiter()
        self._open = self._accepting = True
        os.set_blocking(descriptor, False)

    def write(self, data: bytes, then_close: bool) -> Waiting[None]:
        if len(self._unsent) > MAX_MESSAGE:
            raise Refused("EAGAIN", "the process is not reading its input")
        goal = self._written + len(self._unsent) + len(data)
        if self._accepting:
            self._unsent += data
            self._accepting = not then_close
            self._flush()
        elif data:
            raise Refused("EPIPE", "the process's input is closed")
        while self._written < goal:
            if not self._open:
                raise Refused("EPIPE", "the process's input is closed")
            yield self._progress

    def discard(self) -> None:
        self._written += len(self._unsent)
        self._unsent.clear()
        if self._open:
            self._flush()

    def close(self) -> None:
        if self._open:
            self._open = self._accepting = False
            self._unsent.clear()
            loop.unwatch(self.descriptor)
            os.close(self.descriptor)
            self._progress.fire()

    def _flush(self) -> None:
        try:
            while self._unsent:
                count = os.write(self.descriptor, self._unsent[:_CHUNK])
                del self._unsent[:count]
                self._written += count
        except BlockingIOError:
            loop.watch(self.descriptor, self._flush, loop.WRITABLE)
        except OSError:
            self.close()
        else:
            loop.unwatch(self.descriptor)
            if not self._accepting:
                self.close()
        self._progress.fire()
