"""The half of a cluster that needs no VM: seeing that blobs outlive the host that made them, and freeing them.

Whatever is made anywhere reaches the repository before it is returned, unless a step's caller has opted out. The front
door's own store is a cache, for marking, checks and archives. Its leases stand for the whole cluster's.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

from storage.concurrency import BackgroundTasks
from storage.maps import Volume
from storage.remote.peers import Peers
from storage.store import BlobPin
from treesearch.cluster.handle import WorkerHandle
from treesearch.cluster.membership import Membership
from treesearch.cluster.peers import PeerClient
from treesearch.errors import Damaged, HostLost, Unreachable
from treesearch.settings import Settings
from treesearch.worker import Capture
from treesearch.worker.archives import ArchiveContents
from treesearch.worker.host_vms import HostVms
from vmm.manifest import Manifest

Upload = Callable[[], Awaitable[set[str]]]
"""Returns the blobs that it found no good copy of."""
_REJOIN_SECONDS = 300
"""After the loss of Ray's head the hosts come back one by one, and some later than the API server."""


class Remote(Protocol):
    """What a cluster needs of the service's dealings with the repository."""

    server: str

    async def connect(self) -> str: ...

    async def send(self, digests: set[str], upload: Upload) -> set[str]: ...


class ClusterStore(HostVms):
    def __init__(self, settings: Settings, remote: Remote, members: Membership) -> None:
        super().__init__(settings, last=[Peers(PeerClient(), everyone=True)])
        self._repository, self._members = remote, members
        self._away: dict[str, tuple[WorkerHandle, Capture]] = {}
        """By lease here, the host that has the only copy, and the capture as it knows it."""
        self._assembled, self._sweeping, self._background = asyncio.Event(), asyncio.Lock(), BackgroundTasks()
        self._rejoin_by = 0.0
        self._made_since_start: set[str] = set()
        """Unsent blobs whose host is known. Noted only while others may yet rejoin."""

    async def release(self, lease: str, abandon: bool = False) -> None:
        if away := self._away.pop(lease, None):
            if abandon:
                away[0].unsent -= set(away[1].blobs)
            self._background.start(self._release_away(*away, abandon))
        await super().release(lease, abandon)

    async def forget(self, states: set[str]) -> None:
        await self._everywhere("forget", states)

    async def digests(self) -> set[str]:
        return (await super().digests()).union(*await self._everywhere("digests"))

    async def collect(self, roots: list[Manifest], candidates: set[str], dry_run: bool = False) -> tuple[int, set[str]]:
        async with self._sweeping:
            freed, gone = await super().collect(roots, candidates, dry_run)
            unwanted = set() if dry_run else gone - self._store.pinned()
            for host in self._members.attached():
                host.unsent -= unwanted
            if gone:
                freed += sum(await self._everywhere("discard", gone, dry_run))
            return freed, gone

    async def upload(self, digests: set[str]) -> set[str]:
        await self._assembled.wait()  # Or a blob would count as lost because its host has yet to be found.

        async def from_maker(host: WorkerHandle) -> set[str]:
            with suppress(HostLost):
                if own := digests & host.unsent:
                    lost: set[str] = await host.call("upload", own)
                    host.unsent -= own
                    return own - lost
            return set()

        lost = await super().upload(digests.difference(*await _all(map(from_maker, self._members.attached()))))
        if time.monotonic() < self._rejoin_by and (older := lost - self._made_since_start):
            raise Unreachable(f"no host has layer sha256:{min(older)}, but the one that made it may yet rejoin")
        return lost

    async def stack_layers(self, layers: list[dict[str, Any]]) -> tuple[Volume, str, list[str]]:
        volume, lease, blobs = await super().stack_layers(layers)
        await self._secure_or_abandon(lease)
        return volume, lease, blobs

    async def read_archive(self, path: Path) -> tuple[ArchiveContents, str]:
        contents, lease = await super().read_archive(path)
        await self._secure_or_abandon(lease)
        return contents, lease

    def _assemble(self) -> None:
        self._rejoin_by = time.monotonic() + _REJOIN_SECONDS
        self._assembled.set()

    def _leave_unsent(self, host: WorkerHandle, capture: Capture) -> None:
        host.unsent.update(capture.blobs)
        if time.monotonic() < self._rejoin_by:
            self._made_since_start.update(capture.blobs)

    def _adopt(self, host: WorkerHandle, capture: Capture) -> Capture:
        """The same capture, under a lease of the API server's."""
        (lease := BlobPin(self._store)).keep(capture.blobs)
        self._leases[name := f"{host.id}/{capture.pin}"] = lease, capture.manifest.state
        self._away[name] = host, capture
        return replace(capture, pin=name)

    async def _secure(self, lease: str) -> None:
        """See that the repository has a lease's blobs."""
        digests, away = set(self._leases[lease][0].digests), self._away.get(lease)
        if lost := await self._repository.send(
            digests, lambda: away[0].secure(away[1]) if away else self.upload(digests)
        ):
            raise Damaged(f"layer sha256:{min(lost)} was damaged before it could be uploaded; try again")
        self._away.pop(lease, None)

    async def _secure_or_abandon(self, lease: str) -> None:
        try:
            await self._secure(lease)
        except BaseException:
            await self.release(lease, abandon=True)
            raise

    async def _release_away(self, host: WorkerHandle, capture: Capture, abandon: bool) -> None:
        # A sweep under way may have doomed the same digest before this capture came back. The lease outlasts that.
        async with self._sweeping:
            pass
        with suppress(HostLost):
            await host.call("release", capture.pin, abandon)

    async def _everywhere(self, method: str, *arguments: Any) -> list[Any]:
        """The answers of the hosts that live to give one."""

        async def ask(host: WorkerHandle) -> list[Any]:
            with suppress(HostLost):
                return [await host.call(method, *arguments)]
            return []

        return [answer for answers in await _all(map(ask, self._members.attached())) for answer in answers]


async def _all(work: Iterable[Awaitable[Any]]) -> list[Any]:
    """Like `gather`, but nothing is still running when a failure is raised."""
    outcomes = await asyncio.gather(*work, return_exceptions=True)
    for each in outcomes:
        if isinstance(each, BaseException):
            raise each
    return outcomes
