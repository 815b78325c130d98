"""Other hosts' stores, as places to read blobs from. How they are reached is the caller's affair. It all blocks."""

import hmac
import secrets
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Client, Connection, Listener
from typing import Any

from storage.errors import Unavailable
from storage.remote.sources import Replica

PeerCall = Callable[..., Any]
"""`ask("find", digest, everyone)` lists each host that has a blob, with its copy's hash and size.

`ask("read", host, digest, offset, length, everyone)` gives a range, or raises `FileNotFoundError` to have another copy
tried. With `everyone` there may be no other, so a host that does not answer makes it raise `Unavailable`.
"""


@dataclass(frozen=True)
class Peers:
    """A `BlobSource`: the few hosts that are likely to have a blob or, with `everyone`, all of them."""

    ask: PeerCall
    everyone: bool = False

    def replicas(self, digest: str) -> list[Replica]:
        found = self.ask("find", digest, self.everyone)
        return [Replica(content, _OnPeer(self, host, digest, size)) for host, content, size in found]


@dataclass(frozen=True)
class _OnPeer:
    peers: Peers
    host: str
    digest: str
    size: int

    def read(self, offset: int, length: int) -> bytes:
        return bytes(self.peers.ask("read", self.host, self.digest, offset, length, self.peers.everyone))


@dataclass(frozen=True)
class Relay:
    """A `PeerCall` that survives pickling, for the disk server. It leads to the process that called `serve`."""

    address: str = field(default_factory=lambda: f"\0treesearch-{secrets.token_hex(8)}")
    secret: bytes = field(default_factory=secrets.token_bytes, repr=False)
    """Any local process can connect, so nothing is unpickled before this has been shown."""

    def __call__(self, *request: Any) -> Any:
        with Client(self.address) as connection:
            connection.send_bytes(self.secret)
            connection.send(request)
            answer, error = connection.recv()
        if error:
            raise error
        return answer

    def serve(self, ask: PeerCall) -> None:
        """For the rest of this process's life."""

        def answer(connection: Connection) -> None:
            with connection, suppress(EOFError, OSError):
                if hmac.compare_digest(connection.recv_bytes(len(self.secret)), self.secret):
                    request = connection.recv()
                    try:
                        connection.send((ask(*request), None))
                    except (Unavailable, FileNotFoundError) as error:
                        connection.send((None, error))

        def accept(listener: Listener) -> None:
            while True:
                threading.Thread(target=answer, args=(listener.accept(),), daemon=True).start()

        threading.Thread(target=accept, args=(Listener(self.address, backlog=1024),), daemon=True).start()
