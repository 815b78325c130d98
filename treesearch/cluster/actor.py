"""The Worker as a Ray actor: what it needs to live in a process of its own, and to outlive an API server."""

import asyncio
import logging
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import ray
from pydantic import ValidationError

from storage.concurrency import BackgroundTasks, in_thread
from storage.remote.peers import Peers, Relay
from storage.repository import layout
from storage.store import BlobPin
from treesearch.cluster.handover import hand_over
from treesearch.cluster.peers import PeerClient
from treesearch.errors import HostLost, Incompatible
from treesearch.server_process import lock_folder, prepare_process, widen_loop
from treesearch.settings import Settings
from treesearch.worker.error_mapping import translated
from treesearch.worker.host_vms import HostVms
from vmm.compatibility import Compatibility
from vmm.probe.choice import StoredSnapshots

log = logging.getLogger(__name__)

_FRONT_DOORS_OWN = {"data_dir", "api_key", "read_only_keys", "tls_cert", "tls_key", "host", "port", "ray"}
_SAME_EVERYWHERE = {"repository", "network", "host_timeout_seconds"}


@dataclass(frozen=True)
class ActorConfig:
    """What an API server starts an actor with. One that runs on other terms is replaced."""

    release: str
    repository: str
    """Its id. A share that is not mounted on some host would otherwise pass for it."""
    settings: dict[str, Any]

    @classmethod
    def of(cls, settings: Settings, repository: str) -> "ActorConfig":
        return cls(version("treesearch"), repository, settings.model_dump(exclude=_FRONT_DOORS_OWN))

    def here(self) -> Settings:
        """The host's own environment comes first."""
        if self.release != (installed := version("treesearch")):
            raise Incompatible(f"it has treesearch {installed} and the API server {self.release}; install the same")
        own = {name for name in self.settings.keys() - _SAME_EVERYWHERE if os.environ.get(f"TREESEARCH_{name.upper()}")}
        try:
            settings = Settings(**{name: value for name, value in self.settings.items() if name not in own})
        except ValidationError as error:
            problems = "; ".join(" ".join([*map(str, each["loc"]), each["msg"]]) for each in error.errors())
            raise Incompatible(f"a setting is wrong, with its own variables put first: {problems}") from None
        return settings.model_copy(update={"data_dir": settings.data_dir / "host"})


@dataclass(frozen=True)
class HostInfo:
    """What an API server must know of a host to give it work."""

    compatibility: Compatibility
    base_version: str
    max_vms: int
    draining: bool
    hot: list[str]
    """The device states that it keeps a VM for."""
    unsent: set[str]
    """The blobs that it may have the only copy of."""
    other_releases: Sequence[Compatibility] = ()
    """Those that it restores with, or would download to, but does not boot."""

    @property
    def compatibilities(self) -> list[Compatibility]:
        return [self.compatibility, *self.other_releases]


class WorkerActor(HostVms):
    def __init__(self, host: str, terms: ActorConfig) -> None:
        prepare_process()
        logging.basicConfig(format="%(message)s")
        logging.getLogger("treesearch").setLevel(logging.INFO)
        settings = terms.here()
        self._folder_lock = lock_folder(settings.data_dir)
        self._asking, relay = PeerClient(host), Relay()
        relay.serve(self._asking)
        super().__init__(settings, [Peers(relay)], [Peers(relay, everyone=True)])
        self._terms, self._base_version, self._draining = terms, "", False
        self._api_server, self._starting = asyncio.Lock(), asyncio.Lock()
        self._attachment: str | None = None
        """The id of the lifeline of the API server that is served."""
        self._heard, self._kept_for_others = asyncio.Event(), BlobPin(self._store)
        self._background, self._working = BackgroundTasks(), BackgroundTasks()
        # Threads of their own, or two hosts whose threads all wait for each other's layers would wait for ever.
        self._lending = ThreadPoolExecutor(8)

    # The API server

    async def live(self) -> None:
        """Never returns. Ray fails the call when either side dies, and so tells the other."""
        await asyncio.Event().wait()

    async def attach(self, lifeline: "list[ray.ObjectRef[None]]") -> ActorConfig:
        """Serve the caller, once no other is served, until its call of `live` fails or its heartbeats stop."""
        await self._api_server.acquire()
        self._attachment = lifeline[0].hex()
        self._background.start(self._detach_after(*lifeline))
        return self._terms

    async def serve(self, attachment: str, method: str, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        """All of an API server's calls come through here, since Ray may deliver one long after its caller has gone."""
        try:
            if attachment == self._attachment:
                return await self._working.start(getattr(self, method)(*arguments, **options), awaited=True)
        finally:
            # Whatever came of it, its VMs and leases are gone, and no guest is to blame.
            if attachment != self._attachment:
                raise HostLost("the host has given up on its API server")

    async def heartbeat(self) -> None:
        self._heard.set()

    @translated
    async def welcome(self, server: str, stored: StoredSnapshots) -> HostInfo:
        async with self._starting:
            if not self._base_version:
                assert self._remote
                widen_loop()
                await in_thread(layout.identify, self._remote.repository, self._terms.repository)
                self._base_version = await self.start(stored=lambda: stored)
        (compatibility, *others), hot = (
            self.pool.monitors.compatibilities,
            [each.manifest.state for each in self.pool.hot_vms],
        )
        unsent = await in_thread(self._store.unevictable)
        foreign = await in_thread(hand_over, self._settings.data_dir, server, unsent)
        self._kept_for_others.release()
        self._kept_for_others.keep(foreign)
        unsent -= foreign
        return HostInfo(compatibility, self._base_version, self.max_vms, self._draining, hot, unsent, others)

    async def mark_draining(self, draining: bool) -> None:
        """Kept here for the next API server."""
        self._draining = draining

    async def secure(self, captures: list[tuple[str, set[str]]]) -> set[str]:
        """Upload the blobs of these leases, as `upload` does, and release each lease whose blobs all arrived."""
        lost = await self.upload({digest for _, digests in captures for digest in digests})
        for lease, digests in captures:
            if not digests & lost:
                await self.release(lease)
        return lost

    @translated
    async def discard(self, digests: set[str], dry_run: bool) -> int:
        """Delete those that are not leased, and return their bytes."""
        return await in_thread(lambda: sum(map(self._store.size if dry_run else self._store.delete, digests)))

    async def release(self, lease: str, abandon: bool = False) -> None:
        if lease in self._leases:  # A `secure` that was cancelled may have got to its end all the same.
            await super().release(lease, abandon)

    async def _detach_after(self, lifeline: "ray.ObjectRef[None]") -> None:
        async def listen() -> None:
            while True:
                await asyncio.wait_for(self._heard.wait(), self._settings.host_timeout_seconds)
                self._heard.clear()

        try:
            endings = asyncio.ensure_future(lifeline), asyncio.ensure_future(listen())
            await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
            self._attachment = None
            log.info("The API server has gone or is silent. Ending its VMs")
            for ending in endings:
                ending.cancel()
            await asyncio.gather(*endings, return_exceptions=True)
            await self._working.drain(cancel=True)
            await asyncio.gather(*map(self.close, list(self._open)), *map(self.release, list(self._leases)))
        finally:
            self._api_server.release()

    # The other hosts

    async def set_peers(self, hosts: list[str]) -> None:
        self._asking.set_peers(hosts)

    async def stat_blob(self, digest: str) -> tuple[str, int] | None:
        """The hash and the size of this host's copy, if it has a whole one."""
        copy = self._store.local_replica(digest)
        return (copy.content, copy.stored.size) if copy else None

    async def read_blob(self, digest: str, offset: int, length: int) -> bytes:
        if not (copy := self._store.local_replica(digest)):
            raise FileNotFoundError(digest)
        data = await asyncio.wrap_future(self._lending.submit(copy.stored.read, offset, length))
        self._served_bytes += length
        return data
