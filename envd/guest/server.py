"""Runs each request once, and keeps its reply until the host has it."""

import errno
import fcntl
import os
import struct
from collections.abc import Callable
from time import CLOCK_REALTIME, clock_settime
from types import GeneratorType
from typing import Any

import msgpack

from envd.guest import kernel
from envd.guest.loop import Callback, Waiter
from envd.guest.operations import HANDLERS, AckedReply, Fields, Waiting
from envd.protocol import NOTICE, OK, OK_ACK_NOW, REFUSED, VERSION, Refused, pack

_RNDADDENTROPY, _RNDRESEEDCRNG = 0x40085203, 0x5207


class Dispatcher:
    def __init__(self) -> None:
        self._urandom = os.open("/dev/urandom", os.O_WRONLY)
        """Held open, so that a fork can be reseeded whatever has become of /dev."""
        self._epoch = b""
        self._calls: dict[int, _Call] = {}
        self.send: Callable[[bytes], None] = lambda payload: None
        """Set by the transport that leads to the host at present."""

    def receive(self, payload: bytes) -> None:
        try:
            number, name, arguments, acks = msgpack.unpackb(payload, unicode_errors="surrogateescape")
        except (ValueError, TypeError):
            return  # Cut short by a snapshot or a lost connection. If it still matters, the host sends it again.
        for acked in acks:
            if (call := self._calls.pop(acked, None)) and call.on_ack:
                call.on_ack()
        if number == NOTICE:
            if name == "hello":
                self._hello(**arguments)
            elif name == "cancel":
                self._forget(**arguments)
            elif name == "set_clock" and not kernel.GVISOR:
                clock_settime(CLOCK_REALTIME, arguments["time"])
        elif call := self._calls.get(number):
            if call.reply:
                self.send(call.reply)
        else:
            call = self._calls[number] = _Call(self, number, _perform(name, arguments))
            call.advance()

    def _hello(self, version: int, epoch: bytes, nonce: bytes, time: float, seed: bytes, waiting: list[int]) -> None:
        if not kernel.GVISOR:  # Its clock and its random numbers are the host's.
            clock_settime(CLOCK_REALTIME, time)
            fcntl.ioctl(self._urandom, _RNDADDENTROPY, struct.pack("ii", 8 * len(seed), len(seed)) + seed)
            fcntl.ioctl(self._urandom, _RNDRESEEDCRNG)  # Or siblings repeat each other for up to a minute.
        # Another epoch means that this is a restored copy, and the calls were made of its original.
        for number in list(self._calls):
            if epoch != self._epoch or number not in waiting:
                self._forget(number)
        self._epoch = epoch
        self.send(pack([NOTICE, OK, {"version": VERSION, "nonce": nonce}]))

    def _forget(self, number: int) -> None:
        if call := self._calls.pop(number, None):
            call.abandon()


class _Call:
    def __init__(self, dispatcher: Dispatcher, number: int, steps: Waiting[Any]) -> None:
        self._dispatcher = dispatcher
        self._number = number
        self._steps = steps
        self._awaited: Waiter | None = None
        self.reply: bytes | None = None
        self.on_ack: Callback | None = None

    def advance(self) -> None:
        self._awaited = None
        try:
            try:
                self._awaited = next(self._steps)
            except StopIteration as finished:
                status, value = OK, finished.value
                if isinstance(value, AckedReply):
                    status, value, self.on_ack = OK_ACK_NOW, value.value, value.on_ack
                self.reply = pack([self._number, status, value])
            else:
                self._awaited.waiters.append(self.advance)
                return
        except Exception as error:
            code, message = _explain(error)
            self.reply = pack([self._number, REFUSED, [code, message[:4096]]])
        self._dispatcher.send(self.reply)

    def abandon(self) -> None:
        if self._awaited:
            self._awaited.waiters.remove(self.advance)
            self._steps.close()


def _perform(name: str, arguments: Fields) -> Waiting[Any]:
    if name not in HANDLERS:
        raise Refused("ENOSYS", f"this guest's envd has no operation {name!r}")
    result = HANDLERS[name](**arguments)
    return (yield from result) if isinstance(result, GeneratorType) else result


def _explain(error: Exception) -> tuple[str, str]:
    if isinstance(error, Refused):
        return error.code, error.message
    if isinstance(error, OSError) and error.errno and error.errno in errno.errorcode:
        subject = f"{error.filename}: " if error.filename else ""
        return errno.errorcode[error.errno], f"{subject}{error.strerror}"
    if isinstance(error, TypeError | ValueError | OverflowError):
        return "EINVAL", str(error)
    return "ENOMEM" if isinstance(error, MemoryError) else "EIO", repr(error)
