"""A background process's recent output, addressed by offset so that any connection, or any fork, can carry on."""

import time
from collections import deque
from functools import partial

from envd.guest import loop
from envd.guest.operations import Waiting
from envd.guest.pipes import PipeReader, TerminalReader

_CAPACITY = 1 << 20
_PIECE = 1 << 14
_MAX_PIECES = 4096
_MAX_READ = 1 << 18
_READER_GRACE = 10.0
"""A reader counts as attached for this many seconds after it was last answered."""
_FIRST_READER_GRACE = 2.0
"""The time that the first reader has to turn up."""


class OutputBuffer:
    """When it is full, the process waits for an attached reader. With none, the oldest output is dropped."""

    def __init__(self) -> None:
        self._pieces: deque[tuple[str, bytearray]] = deque()
        self._pipes: list[PipeReader] = []
        self._attached_until = time.monotonic() + _FIRST_READER_GRACE
        self._paused = False
        self.attached_readers = 0
        self._start = 0
        self.end = 0
        self.delivered = 0
        self.changed = loop.Waiter()

    def record(self, stream: str, descriptor: int) -> None:
        reader = TerminalReader if stream == "pty" else PipeReader
        self._pipes.append(reader(descriptor, partial(self._add, stream)))

    def finish(self) -> None:
        """Take in what the pipes still hold. From here on nothing is dropped, since nothing more can come."""
        pipes, self._pipes = self._pipes, []
        loop.unschedule(self._make_room)
        for pipe in pipes:
            pipe.finish()

    def read(self, offset: int) -> tuple[list[tuple[str, bytes]], int]:
        """Output from `offset`, or from the oldest that is left, and the offset that follows it."""
        self._attached_until = time.monotonic() + _READER_GRACE
        offset = max(offset, self._start)
        chunks, position = [], self.end
        for stream, data in reversed(self._pieces):  # Readers are nearly always close to the end.
            if position <= offset:
                break
            position -= len(data)
            if position < offset + _MAX_READ:
                chunks.append((stream, bytes(data[max(offset - position, 0) :])))
        return chunks[::-1], offset + sum(len(data) for _, data in chunks)

    def attach(self) -> Waiting[None]:
        """Count as a reader until closed, however long that reader takes over what it has."""
        self.attached_readers += 1
        try:
            yield loop.Waiter()
        finally:
            self.attached_readers -= 1
            self._make_room()

    def mark_delivered(self, offset: int) -> None:
        self.delivered = max(self.delivered, offset)
        self._make_room()

    def _add(self, stream: str, data: bytes) -> None:
        if self._pieces and self._pieces[-1][0] == stream and len(self._pieces[-1][1]) < _PIECE:
            self._pieces[-1][1].extend(data)
        else:
            self._pieces.append((stream, bytearray(data)))
        self.end += len(data)
        self.changed.fire()
        self._make_room()

    def _is_full(self) -> bool:
        return self.end - self._start > _CAPACITY or len(self._pieces) > _MAX_PIECES

    def _make_room(self) -> None:
        if not self._pipes:
            return
        grace = _READER_GRACE if self.attached_readers else self._attached_until - time.monotonic()
        while self._is_full() and (grace <= 0 or self._start + len(self._pieces[0][1]) <= self.delivered):
            self._start += len(self._pieces.popleft()[1])
        if self._is_full():
            self._paused = True
            loop.schedule(self._make_room, grace)
            for pipe in self._pipes:
                pipe.pause()
        elif self._paused:
            self._paused = False
            loop.unschedule(self._make_room)
            for pipe in self._pipes:
                pipe.resume()
