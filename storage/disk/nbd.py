"""Serves a disk to QEMU over NBD, which needs no mount and no privilege."""

import errno
import socket
import struct
from contextlib import suppress
from io import BufferedReader

from storage.disk.overlay import Overlay
from storage.sectors import SECTOR

_GREETING = b"NBDMAGICIHAVEOPT" + struct.pack(">H", 3)  # Fixed newstyle, no padding.
_OPTION, _OPTION_REPLY = struct.Struct(">8xII"), struct.Struct(">QIII")
_REQUEST, _REPLY = struct.Struct(">6xH8sQI"), struct.Struct(">II8s")
_GO, _ACK, _INFO, _UNSUPPORTED = 7, 1, 3, 2**31 + 1
_READ, _WRITE, _DISCONNECT = 0, 1, 2
_LONGEST = 32 << 20


def serve(connection: socket.socket, disk: Overlay) -> None:
    """Answer one client until it leaves. Flush is not offered: only a capture makes a disk durable."""
    with connection, connection.makefile("rb") as stream, suppress(EOFError, ConnectionError):
        _negotiate(connection, stream, disk.size)
        while True:
            command, cookie, offset, length = _REQUEST.unpack(_take(stream, _REQUEST.size))
            if command == _DISCONNECT or length > _LONGEST:
                return
            payload = _take(stream, length) if command == _WRITE else b""
            failure, data = 0, b""
            try:
                if command == _READ:
                    data = disk.read(offset, length)
                elif command == _WRITE:
                    disk.write(offset, payload)
                else:
                    failure = errno.EINVAL
            except OSError as error:
                failure = error.errno or errno.EIO
            connection.sendall(_REPLY.pack(0x67446698, failure, cookie) + data)


def _negotiate(connection: socket.socket, stream: BufferedReader, size: int) -> None:
    def reply(kind: int, body: bytes = b"") -> bytes:
        return _OPTION_REPLY.pack(0x3E889045565A9, option, kind, len(body)) + body

    connection.sendall(_GREETING)
    _take(stream, 4)
    while True:
        option, length = _OPTION.unpack(_take(stream, _OPTION.size))
        _take(stream, min(length, _LONGEST))
        if option == _GO:
            export, block_sizes = struct.pack(">HQH", 0, size, 1), struct.pack(">HIII", 3, SECTOR, 4096, _LONGEST)
            connection.sendall(reply(_INFO, export) + reply(_INFO, block_sizes) + reply(_ACK))
            return
        connection.sendall(reply(_UNSUPPORTED))


def _take(stream: BufferedReader, length: int) -> bytes:
    data = stream.read(length)
    if len(data) < length:
        raise EOFError
    return data
