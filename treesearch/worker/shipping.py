"""The part of a Worker that moves blobs: to the repository, from registries, and into and out of files."""

import asyncio
import re
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from storage import image
from storage.errors import BadFormat, BrokenBlob, Misconfigured
from storage.layer import Layer
from storage.maps import Volume
from storage.origins import Copy, Registries
from storage.reader import verified
from storage.repository import Repository, locate
from storage.repository.blobs import Blobs
from storage.sources import File
from storage.store import Lease, Store
from storage.volumes import Volumes
from storage.zfile import ZFile
from treesearch.errors import InvalidRequest
from treesearch.settings import Settings
from treesearch.worker import archives, upkeep
from treesearch.worker.archives import Snapshots
from treesearch.worker.faults import translated
from vmm.manifest import Manifest
from vmm.tasks import in_thread

T = TypeVar("T")

_UPLOADS_AT_ONCE = 4
_MIB = 1 << 20
_MOST_FOREIGN_DISK = 16 << 40


def repository(settings: Settings) -> Repository | None:
    if not settings.repository:
        return None
    return locate(settings.repository, settings.s3_endpoint, settings.s3_region, settings.s3_path_style)


class Shipping:
    """A lease that a method returns by name lasts until it is given to `Worker.release`."""

    def __init__(self, settings: Settings) -> None:
        self._remote = Blobs(place) if (place := repository(settings)) else None
        limit = settings.layer_cache_mib and settings.layer_cache_mib * _MIB
        self._store = Store(settings.data_dir / "store", [self._remote] if self._remote else [], limit)
        self._store.claim()
        self._volumes = Volumes(self._store)
        self._leases: dict[str, tuple[Lease, str]] = {}
        self._uploaded_bytes = 0

    @translated
    async def needed(self, manifests: list[Manifest]) -> set[str]:
        return await in_thread(upkeep.needed, self._volumes, manifests)

    async def leased(self) -> set[str]:
        return self._store.leased()

    async def keep(self, digests: set[str]) -> str:
        """Lease blobs that exist already."""
        return (await self._leasing(lambda lease: lease.keep(digests)))[1]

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
    async def stack_foreign(self, layers: list[dict[str, Any]]) -> tuple[Volume, str, list[str]]:
        """A disk of overlaybd layers, bottom first, with its lease and its blobs.

        A layer is `{digest, size, origin}`, which stays in its registry, or `{digest, file}`, which is copied in.
        """
        volume, name = await self._leasing(lambda lease: self._stack(lease, layers))
        return volume, name, list(self._leases[name][0].digests)

    @translated
    async def write_image(self, path: Path, manifest: Manifest, config: dict[str, Any]) -> None:
        await in_thread(image.write, path, self._volumes, manifest.disk, manifest.signature.architecture, config)

    @translated
    async def write_archive(self, path: Path, snapshots: Snapshots, records: bytes) -> None:
        await in_thread(archives.pack, path, self._volumes, snapshots, records)

    @translated
    async def read_archive(self, path: Path) -> tuple[tuple[Snapshots, dict[str, list[str]], bytes], str]:
        """What `archives.unpack` returns, and a lease."""
        try:
            # With a map cache of its own, which a malformed map is not left behind in.
            return await self._leasing(lambda lease: archives.unpack(path, Volumes(self._store), lease))
        except BadFormat as error:
            raise InvalidRequest(f"the archive {error}; `treesearch save` makes one") from error
        except (BrokenBlob, ValidationError) as error:
            cause = error if isinstance(error, BrokenBlob) else "a manifest does not parse"
            raise InvalidRequest(f"the archive has a malformed snapshot: {cause}") from error

    def _traffic(self) -> tuple[int, int, int]:
        with self._store.cache.totals() as totals:
            return totals.used, totals.fetched, self._uploaded_bytes

    def _upload(self, digest: str) -> int:
        if not (remote := self._remote):
            raise Misconfigured("this host has no repository; set TREESEARCH_REPOSITORY")
        here, there, sent = self._store.content(digest), {copy.content for copy in remote.copies(digest)}, 0
        if not (there & {digest, here} if here else there):
            sent, content = self._store.use(
                digest, lambda copy: (remote.put(digest, copy, self._store.staging), copy.content)
            )
            there.add(content)
        self._store.demote(digest, there)
        return sent

    def _stack(self, lease: Lease, layers: list[dict[str, Any]]) -> Volume:
        def checks_itself(layer: Layer) -> bool:
            return layer.hashed or (isinstance(layer.plain, ZFile) and layer.plain.checked)

        registries = Registries(self._store.root / "origins")
        size, digests = 0, [layer["digest"].removeprefix("sha256:") for layer in layers]
        for digest, layer in zip(digests, layers, strict=True):
            if not re.fullmatch("[0-9a-f]{64}", digest):
                raise InvalidRequest(f"{digest[:100]!r} is not a SHA-256 digest")
            if "file" in layer:
                lease.put(verified(Copy(digest, File(Path(layer["file"])))))
            else:
                lease.refer(digest, registries.with_place(digest, layer["origin"], layer["size"]))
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

    async def _leasing(self, work: Callable[[Lease], T]) -> tuple[T, str]:
        lease = Lease(self._store)
        try:
            result = await in_thread(work, lease)
        except BaseException:
            lease.release(abandon=True)
            raise
        self._leases[name := uuid.uuid4().hex] = lease, ""
        return result, name
