"""The `BlobStore` of a cluster: seeing that blobs outlive the host that made them, and freeing them everywhere.

The API server's own store is a cache, for marking, checks and archives. Its pins stand for the whole cluster's.
"""

import asyncio
import logging
import time
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from storage.concurrency import BackgroundTasks, gather_all, in_thread
from storage.errors import BrokenBlob
from storage.maps import Volume
from storage.remote.sources import Peers
from treesearch.cluster.handle import WorkerHandle
from treesearch.cluster.membership import Membership
from treesearch.cluster.peers import PeerClient
from treesearch.errors import Damaged, HostLost, Unreachable
from treesearch.settings import Settings
from treesearch.worker import Capture
from treesearch.worker.archives import ArchiveContents
from treesearch.worker.claims import ClaimWriter
from treesearch.worker.host_store import HostStore
from vmm.manifest import Manifest

log = logging.getLogger(__name__)

_REJOIN_SECONDS = 300
"""After the loss of Ray's head the hosts come back one by one, and some later than the API server."""


class ClusterStore:
    def __init__(self, settings: Settings, claims: ClaimWriter, members: Membership, tasks: BackgroundTasks) -> None:
        self._claims, self._members, self._background = claims, members, tasks
        self._cache = cache = HostStore(settings, claims, last=[Peers(PeerClient(), everyone=True)])
        # The cache fetches what it lacks, so it answers these for the cluster.
        self.pin, self.pinned, self.needed = cache.pin, cache.pinned, cache.needed
        self.verify, self.check, self.memory_in_use = cache.verify, cache.check, cache.memory_in_use
        self.write_image, self.write_archive = cache.write_image, cache.write_archive
        self._adopted: dict[str, tuple[WorkerHandle, Capture]] = {}
        """By pin here, the host that made a capture, and the capture under its pin there."""
        self._started, self._collecting = asyncio.Event(), asyncio.Lock()
        self._rejoin_by = 0.0
        self._made_since_start: set[str] = set()
        """Unsent blobs whose host is known. Noted only while others may yet rejoin."""

    async def start(self) -> None:
        """Once the hosts that are up have been found."""
        self._rejoin_by = time.monotonic() + _REJOIN_SECONDS
        self._started.set()
        if own := await in_thread(self._cache.store.unevictable):
            log.info("Uploading the %d blobs that only this data directory has", len(own))
            # The hosts would be asked for a damaged one, and one that is silent would then stop the start.
            await self._cache.upload(await in_thread(self._intact, own))

    def _intact(self, digests: set[str]) -> set[str]:
        intact = set()
        for digest in digests:
            with suppress(BrokenBlob):
                self._cache.store.verify(digest)
                intact.add(digest)
        return intact

    # From a host to the repository

    def adopt(self, host: WorkerHandle, capture: Capture) -> Capture:
        """The same capture, under a pin of the API server's."""
        with self._cache.writing() as pin:
            pin.keep(capture.blobs)
        name = self._cache.hold(pin, partial(self._members.broadcast, "vms.forget", {capture.manifest.state}))
        self._adopted[name], host.pinned[capture.pin] = (host, capture), capture
        host.unsent.update(capture.blobs)
        if time.monotonic() < self._rejoin_by:
            self._made_since_start.update(capture.blobs)
        return replace(capture, pin=name)

    async def upload_ahead(self, pin: str, keep: bool = False) -> None:
        """Upload a pin's blobs before a row names them. If that fails it is abandoned, unless it is to be kept."""
        digests, adopted = set(self._cache.pins[pin].blobs.digests), self._adopted.get(pin)
        try:
            if lost := await self._upload(digests, adopted[1].pin if adopted else None):
                raise Damaged(f"layer sha256:{min(lost)} was damaged before it could be uploaded; try again")
        except BaseException as error:
            if not keep:
                await self.release(pin, abandon=True)
            if adopted and isinstance(error, Damaged | Unreachable):
                adopted[0].attachment.require_alive()  # If it died that is the cause, and a step can run again.
            raise
        self._claims.uploaded_ahead |= digests
        self._made_since_start -= digests

    async def upload(self, digests: set[str]) -> set[str]:
        return await self._upload(digests)

    async def _upload(self, digests: set[str], hosts_pin: str | None = None) -> set[str]:
        """Each blob is sent by the host that made it or, failing that, from here."""
        await self._claims.add(digests)
        await self._started.wait()  # Or a blob would count as lost because its host has yet to be found.
        makers = [host for host in self._members.attached() if not digests.isdisjoint(host.unsent)]
        sends = [host.send(digests & host.unsent, hosts_pin) for host in makers]
        rest = digests.difference(*([await sends[0]] if len(sends) == 1 else await gather_all(*sends)))
        lost = await self._cache.send(rest) if rest else rest
        if time.monotonic() < self._rejoin_by and (older := lost - self._made_since_start):
            raise Unreachable(f"no host has layer sha256:{min(older)}, but the one that made it may yet rejoin")
        return lost

    # Hosts read the repository and each other, but not this cache, so what is made here goes up at once.

    async def stack_layers(self, layers: list[dict[str, Any]]) -> tuple[Volume, str, list[str]]:
        volume, pin, blobs = await self._cache.stack_layers(layers)
        await self.upload_ahead(pin)
        return volume, pin, blobs

    async def read_archive(self, path: Path) -> tuple[ArchiveContents, str]:
        contents, pin = await self._cache.read_archive(path)
        await self.upload_ahead(pin)
        return contents, pin

    # Freeing

    async def release(self, pin: str, abandon: bool = False) -> None:
        if pin in self._adopted:
            host, capture = self._adopted.pop(pin)
            if host.pinned.pop(capture.pin, None):
                self._background.start(self._release_on(host, capture, abandon))
        await self._cache.release(pin, abandon)

    async def _release_on(self, host: WorkerHandle, capture: Capture, abandon: bool) -> None:
        # A collection under way may have doomed the same digest before this capture came back. The pin outlasts that.
        async with self._collecting:
            pass
        with suppress(HostLost):
            await host.call("blobs.release", capture.pin, abandon)
            if abandon:  # A layer that it shares with another capture stays, and may still have to be sent.
                gone = set(capture.blobs) - await host.call("only_here", capture.blobs)
                host.unsent -= gone

    async def digests(self) -> set[str]:
        return (await self._cache.digests()).union(*await self._members.broadcast("blobs.digests"))

    async def compress(self) -> None:
        await self._members.broadcast("blobs.compress")

    async def collect(self, roots: list[Manifest], candidates: set[str], dry_run: bool = False) -> tuple[int, set[str]]:
        async with self._collecting:
            freed, gone = await self._cache.collect(roots, candidates, dry_run)
            unwanted = set() if dry_run else gone - await self._cache.pinned()
            for host in self._members.attached():
                host.unsent -= unwanted
            if gone:
                freed += sum(await self._members.broadcast("discard", gone, dry_run))
            return freed, gone
