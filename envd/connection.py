"""The host's end of one byte stream to envd. Nothing that arrives on it is trusted."""

import asyncio
import os
import socket
from collections.abc import Callable, Sized
from typing import Any, NamedTuple

import msgpack

from envd.protocol import NOTICE, OK, OK_ACK_NOW, REFUSED, VERSION, Deframer, Disconnected, frame

_MAX_ITEMS = 1 << 17
_MAX_VALUES = 1 << 21

ReplyHandler = Callable[[int, int, Any], None]


class Pipes(NamedTuple):
    """Descriptors that outlive each connection on them."""

    reading: int
    writing: int


Stream = socket.socket | Pipes


class Connection:
    """Owns its socket, if it has one. Passes on the replies that follow the answer to the hello with its `nonce`."""

    def __init__(self, stream: Stream, on_reply: ReplyHandler) -> None:
        self._loop = asyncio.get_running_loop()
        self._stream = stream
        self._reading, self._writing = stream if isinstance(stream, Pipes) else (stream.fileno(), stream.fileno())
        for descriptor in (self._reading, self._writing):
            os.set_blocking(descriptor, False)
        self._on_reply = on_reply
        self._deframer = Deframer()
        self._unsent = bytearray()
        self.nonce = os.urandom(16)
        self.greeted: asyncio.Future[None] = self._loop.create_future()
        self.ended: asyncio.Future[str | None] = self._loop.create_future()
        """What the guest did wrong, or None if the stream merely closed."""
        self._loop.add_reader(self._reading, self._receive)

    def send(self, payload: bytes) -> None:
        if self.ended.done():
            return
        was_idle = not self._unsent
        self._unsent += frame(payload)
        if was_idle:
            self._flush()

    def close(self, violation: str | None = None) -> None:
        if not self.ended.done():
            self.ended.set_result(violation)
            self._loop.remove_reader(self._reading)
            self._loop.remove_writer(self._writing)
            if isinstance(self._stream, socket.socket):
                self._stream.close()

    def _flush(self) -> None:
        try:
            del self._unsent[: os.write(self._writing, self._unsent)]
        except BlockingIOError:
            pass
        except OSError:
            self._unsent.clear()  # The reader finds the end too, after any replies that came before it.
        if self._unsent:
            self._loop.add_writer(self._writing, self._flush)
        else:
            self._loop.remove_writer(self._writing)

    def _receive(self) -> None:
        try:
            data = os.read(self._reading, 1 << 16)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self.close()
        try:
            for payload in self._deframer.feed(data):
                if self.greeted.done():
                    self._on_reply(*_parse(payload))
                elif self.nonce in payload:
                    self._accept_greeting(payload)
        except Disconnected as violation:
            self.close(str(violation))

    def _accept_greeting(self, payload: bytes) -> None:
        match _parse(payload):
            case (number, _, {"nonce": self.nonce, "version": int(version)}) if number == NOTICE:
                if version != VERSION:
                    raise Disconnected(f"the guest's envd speaks protocol {version}, and this host speaks {VERSION}")
                self.greeted.set_result(None)
            case _:
                raise Disconnected("the guest sent a malformed greeting")


def _parse(payload: bytes) -> tuple[int, int, Any]:
    values = 0

    def count(container: Sized) -> Sized:
        # One byte on the wire can be an object of sixty here.
        nonlocal values
        values += len(container) + 1
        if values > _MAX_VALUES:
            raise ValueError("too many values")
        return container

    try:
        reply = msgpack.unpackb(
            payload,
            unicode_errors="replace",
            list_hook=count,
            object_hook=count,
            max_array_len=_MAX_ITEMS,
            max_map_len=_MAX_ITEMS,
            max_ext_len=0,
        )
    except (ValueError, msgpack.UnpackException) as error:
        raise Disconnected("the guest sent a frame that is malformed or too large") from error
    match reply:
        case [int(number), int(status), value] if status in (OK, OK_ACK_NOW):
            return number, status, value
        case [int(number), int(status), [str(code), str(message)]] if status == REFUSED:
            return number, status, (code[:32], message[:4096])
    raise Disconnected("the guest sent a message that is not a reply")
