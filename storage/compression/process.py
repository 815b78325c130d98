"""The server's end of the compressing process.

A thread would not do: at a low priority it could lose the CPU while it holds Python's lock, and stall the whole server.
"""

import pickle
import socket
import subprocess
import sys
from contextlib import suppress

from storage.errors import StorageError

_TIMEOUT = 3600
"""Seconds for one blob. On a busy host the process gets next to no CPU, and that is no fault."""


class CompressingProcess:
    """It starts when it is first needed."""

    def __init__(self) -> None:
        self._socket, self._theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._socket.settimeout(_TIMEOUT)
        self._popen: subprocess.Popen[bytes] | None = None

    def compress(self, name: str, source: int, target: int) -> bool:
        """As `blob.compress`. It blocks."""
        try:
            if not self._popen:
                with self._theirs:  # -P keeps the caller's folder off sys.path: it may have a `storage` of its own.
                    command = [sys.executable, "-P", "-m", "storage.compression"]
                    self._popen = subprocess.Popen(command, stdin=self._theirs.fileno(), start_new_session=True)
            socket.send_fds(self._socket, [name.encode()], [source, target])
            reply = pickle.loads(self._socket.recv(4096))
        except (EOFError, OSError) as error:
            raise StorageError("the compressing process has stopped, or does not answer") from error
        if isinstance(reply, OSError):
            raise reply
        return bool(reply)

    def interrupt(self) -> None:
        """Make a call in another thread fail now, and all later ones."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """Once no call is under way. It blocks."""
        self._socket.close()
        self._theirs.close()
        if self._popen:
            self._popen.kill()
            self._popen.wait()
