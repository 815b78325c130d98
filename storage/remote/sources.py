"""Where a blob that is not on this host can be read: a registry, or another host's store. It all blocks."""

import hmac
import json
import secrets
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Client, Connection, Listener
from operator import itemgetter
from pathlib import Path
from typing import Any, Protocol

from storage.errors import Unavailable
from storage.formats.byte_source import ByteSource, verified
from storage.formats.zfile import ZFile
from storage.oci.errors import ImageError

PeerCall = Callable[..., Any]
"""`ask("find", digest, everyone)` lists each host that has a blob, with its copy's hash and size.

`ask("read", host, digest, offset, length, everyone)` gives a range, or raises `FileNotFoundError` to have another copy
tried. With `everyone` there may be no other, so a host that does not answer makes it raise `Unavailable`.
"""


@dataclass(frozen=True)
class Replica:
    content: str
    """The SHA-256 of its plain form. That is the blob's digest, unless it holds only part of a layer."""
    stored: ByteSource
    wrapped: bool = False
    """Whether `stored` is a ZFile around the plain form."""

    def plain(self) -> ByteSource:
        return ZFile(self.stored) if self.wrapped else self.stored

    def verified(self) -> Iterator[bytes]:
        return verified(self.plain(), self.content)


class BlobSource(Protocol):
    """It must survive pickling, since the disk server reads from it too."""

    def replicas(self, digest: str) -> list[Replica]:
        """Empty if it lacks the blob. Raises `Unavailable` if it cannot tell."""


@dataclass(frozen=True)
class Registries:
    """Third-party layers, each in the registries that a file in `folder` lists."""

    folder: Path

    def replicas(self, digest: str) -> list[Replica]:
        if not (locations := self._locations(digest)):
            return []
        from storage.oci import registry  # Its HTTP client would slow every start of the disk server.

        blobs = [
            registry.RegistryBlob(registry.RegistryAccess(**each["origin"]), f"sha256:{digest}", each["size"])
            for each in locations
        ]
        return [Replica(digest, _InRegistry(blob, blob.size)) for blob in blobs]

    def with_location(self, digest: str, access: dict[str, Any], size: int) -> list[dict[str, Any]]:
        """Images share layers, so a new location comes first but the others stay: older templates may outlive it."""
        same = itemgetter("registry", "repository")
        others = [each for each in self._locations(digest) if same(each["origin"]) != same(access)]
        return [{"origin": access, "size": size}, *others]

    def _locations(self, digest: str) -> list[dict[str, Any]]:
        try:
            return list(json.loads((self.folder / digest).read_bytes()))
        except FileNotFoundError:
            return []


@dataclass(frozen=True)
class _InRegistry:
    blob: ByteSource
    size: int

    def read(self, offset: int, length: int) -> bytes:
        try:
            return self.blob.read(offset, length)
        except ImageError as error:
            raise Unavailable(str(error)) from error


@dataclass(frozen=True)
class Peers:
    """A `BlobSource`: the few hosts that are likely to have a blob or, with `everyone`, all of them."""

    ask: PeerCall
    """How they are reached is the caller's affair."""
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
