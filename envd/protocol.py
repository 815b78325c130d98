"""What the host and envd say to each other, and how it is framed. Both sides run this file.

A request is `[id, operation, arguments, acks]`, where `acks` lists the replies that have arrived since the last one.
A reply is `[id, status, value]`. Old envds live on in stored nodes, so `hello` and its reply never change shape, and
any other change that an old envd would misread raises `VERSION`.

On a serial port, the first release's envd answers the plainest requests from C and leaves the rest to its Python. Both
rely on the framing, on an epoch of 16 bytes, on ids that only rise within it, and on `waiting` naming each call that
will be sent again. The C is quicker under emulation, but takes a request only with its keys in this order: `version,
epoch, nonce, time, seed, waiting` for `hello`, and `timeout, limit, argv`, with no others, for `run`.
"""

from typing import Any

import msgpack

VERSION = 1
PORT_NAME = "envd"
VSOCK_PORT = 1024
GVISOR_FOLDER = "/.treesearch-envd"
"""Where a root image for gVisor holds envd, which removes it on starting."""
MAX_MESSAGE = 16 << 20

NOTICE = 0
"""The id of messages that are not calls: they are sent once and never replayed."""

OK = 0
OK_ACK_NOW = 1
"""As OK, but envd is waiting to hear that the reply arrived."""
REFUSED = 2
"""The value is `[code, message]`."""

# Neither byte occurs in UTF-8, so text is never escaped.
_END, _ESCAPE = b"\xc1", b"\xf5"
_ESCAPED_END, _ESCAPED_ESCAPE = b"\xf5\x01", b"\xf5\x02"


class Disconnected(Exception):
    """The guest died, hung, or does not speak this protocol. The operation may or may not have run."""


class Refused(Exception):
    """envd answered with an error. `code` is the name of an errno, such as "ENOENT"."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return self.message


def pack(message: Any) -> bytes:
    payload: bytes = msgpack.packb(message, unicode_errors="surrogateescape")
    if len(payload) > MAX_MESSAGE:
        raise Refused("E2BIG", f"a message of {len(payload)} bytes is over the limit of {MAX_MESSAGE}")
    return payload


def frame(payload: bytes) -> bytes:
    """The leading END cuts off whatever a snapshot or a lost connection left half sent."""
    return _END + payload.replace(_ESCAPE, _ESCAPED_ESCAPE).replace(_END, _ESCAPED_END) + _END


class Deframer:
    """Splits a stream into payloads, in bounded memory, starting anywhere in it."""

    def __init__(self, limit: int = MAX_MESSAGE) -> None:
        self._limit = limit
        self._partial = bytearray()

    def feed(self, data: bytes) -> list[bytes]:
        """The payloads that `data` completes. One over the limit is reported as empty, which no message is."""
        *endings, rest = data.split(_END)
        payloads = []
        for stuffed in endings:
            if self._partial:
                stuffed = bytes(self._partial) + stuffed
                self._partial.clear()
            if stuffed:
                payload = stuffed.replace(_ESCAPED_END, _END).replace(_ESCAPED_ESCAPE, _ESCAPE)
                payloads.append(payload if len(payload) <= self._limit else b"")
        if rest:
            self._partial += rest
            if len(self._partial) > 2 * self._limit:
                self._partial.clear()
                payloads.append(b"")
        return payloads
