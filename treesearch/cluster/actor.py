"""The Ray actor that holds a host's worker in a process of its own, which outlives an API server."""

import asyncio
import hashlib
import logging
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import ray
from pydantic import BaseModel, ValidationError

from storage.concurrency import BackgroundTasks, in_thread
from storage.remote.sources import Peers, Relay
from storage.repository import layout
from storage.store import BlobPin, sync
from treesearch.cluster.calls import Calls
from treesearch.cluster.peers import PeerClient
from treesearch.errors import HostLost, Incompatible
from treesearch.server_process import enlarge_thread_pool, lock_folder, prepare_process
from treesearch.settings import Settings
from treesearch.worker.host_store import HostStore
from treesearch.worker.host_vms import HostVms
from vmm.compatibility import Compatibility
from vmm.probe.choice import StoredSnapshots

log = logging.getLogger(__name__)

_API_SERVER_ONLY = {"data_dir", "api_key", "read_only_keys", "tls_cert", "tls_key", "host", "port", "ray"}
_SAME_EVERYWHERE = {"repository", "network", "host_timeout_seconds"}


def _release() -> str:
    """With a hash of the source, since the calls between machines change between two raises of the version too."""
    source = b"".join(file.read_bytes() for file in sorted(Path(__file__).parents[1].rglob("*.py")))
    return f"{version('treesearch')}+{hashlib.sha256(source).hexdigest()[:8]}"


@dataclass(frozen=True)
class ActorConfig:
    """What an API server starts an actor with. One that runs with another is replaced."""

    release: str
    repository: str
    """Its id. A share that is not mounted on some host would otherwise pass for it."""
    settings: dict[str, Any]

    @classmethod
    def of(cls, settings: Settings, repository: str) -> "ActorConfig":
        return cls(_release(), repository, settings.model_dump(exclude=_API_SERVER_ONLY))

    def here(self) -> Settings:
        """The host's own environment comes first."""
        if self.release != (installed := _release()):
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

    compatibilities: list[Compatibility]
    """First what it boots with, and then the other releases that it restores with, or would download to."""
    base_version: str
    max_vms: int
    draining: bool
    hot: list[str]
    """The device states that it keeps a VM for."""
    unsent: set[str]
    """The blobs that it may have the only copy of."""


class WorkerActor:
    def __init__(self, host: str, config: ActorConfig) -> None:
        prepare_process()
        logging.basicConfig(format="%(message)s")
        logging.getLogger("treesearch").setLevel(logging.INFO)
        self._config, self._settings = config, config.here()
        self._folder_lock = lock_folder(self._settings.data_dir)
        self._peers, relay = PeerClient(host), Relay()
        relay.serve(self._peers)
        self.blobs = HostStore(self._settings, first=[Peers(relay)], last=[Peers(relay, everyone=True)])
        self.vms = HostVms(self._settings, self.blobs)
        self._base_version, self._draining = "", False
        self._api_server, self._starting = asyncio.Lock(), asyncio.Lock()
        self._attachment: str | None = None
        """The id of the served API server's call of `live`."""
        self._heard, self._kept_for_others = asyncio.Event(), BlobPin(self.blobs.store)
        self._background, self._calls = BackgroundTasks(), Calls(self)
        # Threads of their own, or two hosts whose threads all wait for each other's layers would wait for ever.
        self._peer_reads = ThreadPoolExecutor(8)

    # The API server

    async def live(self) -> None:
        """Never returns. Ray fails the call when either side dies, and so tells the other."""
        await asyncio.Event().wait()

    async def attach(self, live_call: "list[ray.ObjectRef[None]]") -> ActorConfig:
        """Serve the caller, once no other is served, until its call of `live` fails or its heartbeats stop."""
        await self._api_server.acquire()
        self._attachment, self._calls = live_call[0].hex(), Calls(self)
        self._background.start(self._detach_after(*live_call))
        return self._config

    async def serve(self, attachment: str, requests: dict[int, bytes], awaited: list[int]) -> dict[int, bytes] | None:
        """Call methods such as `vms.step`. All come this way, since Ray may deliver one after its caller left."""
        try:
            return await self._calls.exchange(requests, awaited) if attachment == self._attachment else None
        finally:
            # Whatever came of it, its VMs and pins are gone, and no guest is to blame.
            if attachment != self._attachment:
                raise HostLost("the host has given up on its API server")

    async def cancel(self, call: int) -> bool:
        return self._calls.cancel(call)

    async def heartbeat(self) -> bool:
        self._heard.set()
        return self.vms.is_failing

    async def start(self, server: str, stored: StoredSnapshots) -> HostInfo:
        """Each API server calls this. The VMs start at the first call."""
        async with self._starting:
            if not self._base_version:
                enlarge_thread_pool(self._settings.max_vms)
                assert self.blobs.remote
                await in_thread(layout.identify, self.blobs.remote.repository, self._config.repository)
                self._base_version = await self.vms.start(stored=lambda: stored)
        unsent = await in_thread(self.blobs.store.unevictable)
        of_others = await in_thread(_hand_over, self._settings.data_dir, server, unsent)
        self._kept_for_others.release()
        self._kept_for_others.keep(of_others)
        hot = [each.manifest.state for each in self.vms.pool.hot_vms]
        restores = [each for runtime in self.vms.pool.runtimes.values() for each in runtime.compatibilities]
        return HostInfo(restores, self._base_version, self.vms.max_vms, self._draining, hot, unsent - of_others)

    async def mark_draining(self, draining: bool) -> None:
        """Kept here for the next API server."""
        self._draining = draining

    async def send(self, digests: set[str], pins: list[str]) -> set[str]:
        """`HostStore.send`, which also releases these pins if nothing was lost."""
        if not (lost := await self.blobs.send(digests)):
            for pin in pins:
                await self.blobs.release(pin)
        return lost

    async def only_here(self, digests: list[str]) -> set[str]:
        """Those that this host may have the only copy of."""
        return {digest for digest in digests if self.blobs.store.path(digest).exists()}

    async def discard(self, digests: set[str], dry_run: bool) -> int:
        """Delete those that are not pinned, and return their bytes."""
        store = self.blobs.store
        return await in_thread(lambda: sum(map(store.size if dry_run else store.delete, digests)))

    async def _detach_after(self, live_call: "ray.ObjectRef[None]") -> None:
        async def listen() -> None:
            while True:
                await asyncio.wait_for(self._heard.wait(), self._settings.host_timeout_seconds)
                self._heard.clear()

        try:
            endings = asyncio.ensure_future(live_call), asyncio.ensure_future(listen())
            await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
            self._attachment = None
            log.info("The API server has gone or is silent. Ending its VMs")
            for ending in endings:
                ending.cancel()
            await asyncio.gather(*endings, return_exceptions=True)
            await self._calls.close()
            vms, pins = list(self.vms.instances), list(self.blobs.pins)
            await asyncio.gather(*map(self.vms.close, vms), *map(self.blobs.release, pins))
        finally:
            self._api_server.release()

    # The other hosts

    async def set_peers(self, hosts: list[str]) -> None:
        self._peers.set_peers(hosts)

    async def stat_blob(self, digest: str) -> tuple[str, int] | None:
        """The hash and the plain size of this host's copy, if it has a whole one."""
        copy = self.blobs.store.local_replica(digest)
        return (copy.content, size) if copy and (size := self.blobs.store.size(digest)) else None

    async def read_blob(self, digest: str, offset: int, length: int) -> bytes:
        """Of its plain form, since it may be compressed between two reads."""
        read = partial(self.blobs.store.use_local, digest, lambda copy: copy.plain().read(offset, length))
        data = await asyncio.wrap_future(self._peer_reads.submit(read))
        self.blobs.served_bytes += length
        return data


class _Served(BaseModel):
    """Whose blobs a host has yet to upload. Any other API server would take them for garbage, and collect them."""

    last: str
    unsent: dict[str, set[str]] = {}
    """By earlier server, the blobs that it may come back for."""


def _hand_over(data_dir: Path, server: str, unsent: set[str]) -> set[str]:
    """Note that `server` is the API server now, and return those of the unsent blobs that are another's. Blocks."""
    file = data_dir / "front-doors.json"  # Hosts of every release keep it under this name.
    served = _Served.model_validate_json(file.read_bytes()) if file.exists() else _Served(last=server)
    owners = served.unsent | {served.last: unsent.difference(*served.unsent.values())}
    others = {owner: kept for owner, digests in owners.items() if owner != server and (kept := digests & unsent)}
    if (now := _Served(last=server, unsent=others)) != served or not file.exists():
        (staged := file.with_suffix(".new")).write_text(now.model_dump_json())
        sync(staged)
        staged.rename(file)
        sync(data_dir)
    return set[str]().union(*others.values())
