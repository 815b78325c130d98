"""The half of a Worker that needs no VM: one host's blobs, their upkeep, and their ways in and out."""

import asyncio
import re
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from storage import overlaybd_image
from storage.concurrency import in_thread
from storage.errors import BadFormat, BrokenBlob, Misconfigured
from storage.formats.byte_source import File
from storage.formats.lsmt import Layer
from storage.formats.zfile import ZFile
from storage.maps import Volume
from storage.remote.reader import verified
from storage.remote.sources import BlobSource, Registries, Replica
from storage.repository import Repository, locate
from storage.repository.blobs import RepositoryBlobs
from storage.store import BlobPin, Store
from storage.volumes import Volumes
from treesearch.errors import InvalidRequest
from treesearch.settings import Settings
from treesearch.worker import archives, gc
from treesearch.worker.archives import ArchiveContents, Snapshots
from treesearch.worker.error_mapping import translated
from vmm.manifest import Manifest

T = TypeVar("T")

_UPLOADS_AT_ONCE = 4
_MIB = 1 << 20
_MOST_FOREIGN_DISK = 16 << 40


def repository(settings: Settings) -> Repository | None:
    if not settings.repository:
        return None
    return locate(settings.repository, settings.s3_endpoint, settings.s3_region, settings.s3_path_style)


class HostStore:
    """A lease that a method returns by name lasts until it is given to `release`."""

    def __init__(self, settings: Settings, first: Sequence[BlobSource] = (), last: Sequence[BlobSource] = ()) -> None:
        """A missing blob is looked for in `first`, then in the repository, then in `last`."""
        self._remote = RepositoryBlobs(place) if (place := repository(settings)) else None
        limit = settings.layer_cache_mib and settings.layer_cache_mib * _MIB
        self._store = Store(settings.data_dir / "store", [*first, *filter(None, [self._remote]), *last], limit)
        self._store.open_for_writing()
        self._volumes = Volumes(self._store)
        self._leases: dict[str, tuple[BlobPin, str]] = {}
        self._uploaded_bytes = self._served_bytes = 0

    @translated
    async def needed(self, manifests: list[Manifest]) -> set[str]:
        return await in_thread(gc.needed, self._volumes, manifests)

    @translated
    async def memory_in_use(self, manifest: Manifest) -> int:
        """The bytes of a snapshot's memory that the store holds data for."""
        return await in_thread(gc.occupied, self._volumes, manifest.memory)

    async def pinned(self) -> set[str]:
        return self._store.pinned()

    async def pin(self, digests: set[str]) -> str:
        """Lease blobs that exist already."""
        return (await self._leasing(lambda lease: lease.keep(digests)))[1]

    async def release(self, pin: str, abandon: bool = False) -> None:
        """Say that a capture is now recorded or, with `abandon`, that it never will be."""
        held, state = self._leases.pop(pin)
        held.release(abandon)
        if abandon:
            await self.forget({state})

    async def forget(self, states: set[str]) -> None:
        """End any VM that is kept for a snapshot with one of these device states."""

    @translated
    async def collect(self, roots: list[Manifest], candidates: set[str], dry_run: bool = False) -> tuple[int, set[str]]:
        """Free what `roots` do not need of `candidates`. One at a time, and with roots that are current at the call."""
        with self._store.collecting():
            return await in_thread(gc.sweep, self._volumes, roots, candidates, dry_run)

    @translated
    async def digests(self) -> set[str]:
        return await in_thread(self._store.digests)

    @translated
    async def verify(self, present: Manifest, target: Manifest, own: list[str]) -> None:
        await in_thread(gc.require, self._volumes, present, target, own)

    @translated
    async def check(self, manifests: dict[str, Manifest]) -> tuple[int, int, dict[str, list[str]]]:
        # With a map cache of its own, which cannot hide a damaged map.
        return await in_thread(gc.check, Volumes(self._store), manifests)

    @translated
    async def upload(self, digests: set[str]) -> set[str]:
        """See that the repository has blobs which the caller has claimed. Returns those with no good copy anywhere."""
        waiting, lost = list(digests), set()

        async def work() -> None:
            while waiting:
                digest = waiting.pop()
                try:
                    sent = await in_thread(self._upload, digest)
                    self._uploaded_bytes += sent
                except BrokenBlob:
                    lost.add(digest)
                except Exception:
                    waiting.clear()
                    raise

        for outcome in await asyncio.gather(*(work() for _ in range(_UPLOADS_AT_ONCE)), return_exceptions=True):
            if outcome:
                raise outcome
        return lost

    @translated
    async def stack_layers(self, layers: list[dict[str, Any]]) -> tuple[Volume, str, list[str]]:
        """A disk of overlaybd layers, bottom first, with its lease and its blobs.

        A layer is `{digest, size, origin}`, which stays in its registry, or `{digest, file}`, which is copied in.
        """
        volume, name = await self._leasing(lambda lease: self._stack(lease, layers))
        return volume, name, list(self._leases[name][0].digests)

    @translated
    async def write_image(self, path: Path, manifest: Manifest, config: dict[str, Any]) -> None:
        await in_thread(
            overlaybd_image.write, path, self._volumes, manifest.disk, manifest.compatibility.architecture, config
        )

    @translated
    async def write_archive(self, path: Path, snapshots: Snapshots, records: bytes) -> None:
        await in_thread(archives.pack, path, self._volumes, snapshots, records)

    @translated
    async def read_archive(self, path: Path) -> tuple[ArchiveContents, str]:
        """What `archives.unpack` returns, and a lease."""
        try:
            # With a map cache of its own, which a malformed map is not left behind in.
            return await self._leasing(lambda lease: archives.unpack(path, Volumes(self._store), lease))
        except BadFormat as error:
            raise InvalidRequest(f"the archive {error}; `treesearch save` makes one") from error
        except (BrokenBlob, ValidationError) as error:
            cause = error if isinstance(error, BrokenBlob) else "a manifest does not parse"
            raise InvalidRequest(f"the archive has a malformed snapshot: {cause}") from error

    def _traffic(self) -> dict[str, int]:
        with self._store.cache.totals() as now:
            sent = {"uploaded_bytes": self._uploaded_bytes, "served_bytes": self._served_bytes}
            return sent | {"cached_bytes": now.used, "fetched_bytes": now.fetched}

    def _upload(self, digest: str) -> int:
        if not (remote := self._remote):
            raise Misconfigured("this host has no repository; set TREESEARCH_REPOSITORY")
        here, sent = self._store.local_replica(digest), 0
        # A small blob that has never been seen there is almost surely new, and sending costs less than asking.
        is_new = here and here.stored.size < _MIB and self._store.path(digest).exists()
        there = set() if is_new else {copy.content for copy in remote.replicas(digest)}
        if not (there & {digest, here.content} if here else there):
            sent, content = self._store.use(
                digest, lambda copy: (remote.put(digest, copy, self._store.staging), copy.content)
            )
            there.add(content)
        self._store.mark_evictable(digest, there)
        return sent

    def _stack(self, lease: BlobPin, layers: list[dict[str, Any]]) -> Volume:
        def checks_itself(layer: Layer) -> bool:
            return layer.hashed or (isinstance(layer.plain, ZFile) and layer.plain.checked)

        registries = Registries(self._store.root / "origins")
        size, digests = 0, [layer["digest"].removeprefix("sha256:") for layer in layers]
        for digest, layer in zip(digests, layers, strict=True):
            if not re.fullmatch("[0-9a-f]{64}", digest):
                raise InvalidRequest(f"{digest[:100]!r} is not a SHA-256 digest")
            if "file" in layer:
                lease.put(verified(Replica(digest, File(Path(layer["file"])))))
            else:
                lease.add_registry_layer(digest, registries.with_location(digest, layer["origin"], layer["size"]))
                if not self._store.use_layer(digest, checks_itself):  # Only its digest can vouch for it: take it all.
                    self._store.use(digest, lambda copy: lease.put(verified(copy)))
            size = self._store.use_layer(digest, lambda opened: opened.size) or size
        if not 0 < size <= _MOST_FOREIGN_DISK:
            raise InvalidRequest(f"the image's disk has {size} bytes; it must have some, and at most 16 TiB")
        volume = Volume(-(-size // _MIB) * _MIB)
        for digest in digests:
            volume = self._volumes.stack(lease, volume, digest)
        lease.sync()
        return volume

    async def _leasing(self, work: Callable[[BlobPin], T]) -> tuple[T, str]:
        lease = BlobPin(self._store)
        try:
            result = await in_thread(work, lease)
        except BaseException:
            lease.release(abandon=True)
            raise
        self._leases[name := uuid.uuid4().hex] = lease, ""
        return result, name
