"""The compressing process. It is handed open files, changes no name, and ends when its socket closes."""

import os
import pickle
import socket
from contextlib import suppress
from pathlib import Path

from storage.compression.blob import compress

_NICENESS = 10
"""A tenth of a step's share of the CPU. With less, a host that is never idle would never catch up."""


def main() -> None:
    os.nice(_NICENESS)
    with suppress(OSError):  # Where the kernel shares time among sessions, the session's own value is what counts.
        Path("/proc/self/autogroup").write_text(str(_NICENESS))
    with socket.socket(fileno=0) as server, suppress(ConnectionError):
        while (request := socket.recv_fds(server, 4096, 2))[0]:
            name, descriptors = request[:2]
            reply: bool | OSError
            try:
                reply = compress(name.decode(), *descriptors)
            except OSError as error:
                reply = error
            for descriptor in descriptors:
                os.close(descriptor)
            server.send(pickle.dumps(reply))


main()
