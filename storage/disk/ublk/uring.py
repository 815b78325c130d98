"""As much io_uring as ublk needs: a driver's commands, one at a time. No Python binding can fill one in."""

import ctypes
import mmap
import os
import struct
from contextlib import ExitStack, suppress

from storage import linux

_SETUP, _ENTER = 425, 426
_SQE128, _GET_EVENTS, _URING_CMD = 1 << 10, 1, 46
_SQES_AT = 0x1000_0000
_PARAMETERS = struct.Struct("=8xI32xI32xII12xI16x")  # Flags; where the SQ's tail is, and the CQ's head, tail and rows.
_SQE, _CQE, _INDEX = struct.Struct("=B3xiI36x80s"), struct.Struct("=8xi4x"), struct.Struct("=I")


def buffer(contents: bytes) -> linux.Buffer:
    """Memory that the kernel may write to."""
    return ctypes.create_string_buffer(contents, len(contents))


class Ring:
    """It has room for one command, and so for two results."""

    def __init__(self, held: ExitStack) -> None:
        parameters = buffer(_PARAMETERS.pack(_SQE128, 0, 0, 0, 0))
        self._ring = linux.call("syscall", _SETUP, 1, parameters)
        held.callback(os.close, self._ring)
        _, self._sq_tail, self._cq_head, self._cq_tail, self._cqes = _PARAMETERS.unpack(parameters.raw)
        self._queues = held.enter_context(mmap.mmap(self._ring, self._cqes + 2 * _CQE.size))
        self._sqe = held.enter_context(mmap.mmap(self._ring, _SQE.size, offset=_SQES_AT))

    def submit(self, device: int, operation: int, command: bytes) -> None:
        _SQE.pack_into(self._sqe, 0, _URING_CMD, device, operation, command)
        self._advance(self._sq_tail)
        linux.call("syscall", _ENTER, self._ring, 1, 0, 0, 0, 0)

    def result(self) -> int:
        """Wait for the command to end. A failure is minus its errno."""
        while (head := self._index(self._cq_head)) == self._index(self._cq_tail):
            with suppress(InterruptedError):
                linux.call("syscall", _ENTER, self._ring, 0, 1, _GET_EVENTS, 0, 0)
        [result] = _CQE.unpack_from(self._queues, self._cqes + head % 2 * _CQE.size)
        self._advance(self._cq_head)
        return int(result)

    def _index(self, at: int) -> int:
        return int(_INDEX.unpack_from(self._queues, at)[0])

    def _advance(self, at: int) -> None:
        _INDEX.pack_into(self._queues, at, (self._index(at) + 1) & 0xFFFF_FFFF)
