"""The `BlobStore` of one host: its blobs, their collection, and their ways in and out."""

import re
import uuid
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError

from storage import overlaybd_image
from storage.compression.compressor import Compressor
from storage.concurrency import KeyedLock, gather_all, in_own_thread, in_thread
from storage.errors import BadFormat, BrokenBlob
from storage.formats.byte_source import File
from storage.formats.lsmt import Layer
from storage.formats.zfile import ZFile
from storage.maps import Volume
from storage.remote.sources import BlobSource, Registries, Replica
from storage.repository import locate
from storage.repository.blobs import RepositoryBlobs
from storage.repository.watch import WatchedRepository, watched
from storage.store import BlobPin, Store
from storage.volumes import Volumes
from treesearch.errors import InvalidRequest
from treesearch.settings import Settings
from treesearch.worker import archives, gc
from treesearch.worker.archives import ArchiveContents, Snapshots
from treesearch.worker.claims import ClaimWriter
from treesearch.worker.error_mapping import translated
from vmm.manifest import Manifest
from vmm.runtime import files_of

_UPLOADS_AT_ONCE = 4
_MIB = 1 << 20
_MAX_DISK_BYTES = 16 << 40


def repository_of(settings: Settings) -> WatchedRepository | None:
    if not settings.repository:
        return None
    return watched(locate(settings.repository, settings.s3_endpoint, settings.s3_region, settings.s3_path_style))


class _OpenPin(NamedTuple):
    blobs: BlobPin
    on_abandon: Callable[[], Awaitable[object]] | None


@translated
class HostStore:
    def __init__(
        self,
        settings: Settings,
        claims: ClaimWriter | None = None,
        first: Sequence[BlobSource] = (),
        last: Sequence[BlobSource] = (),
    ) -> None:
        """A missing blob is looked for in `first`, then in the repository, then in `last`."""
        self._claims = claims
        self.remote = RepositoryBlobs(found) if (found := repository_of(settings)) else None
        limit = settings.layer_cache_mib and settings.layer_cache_mib * _MIB
        self.store = Store(settings.data_dir / "store", [*first, *filter(None, [self.remote]), *last], limit)
        self.store.space.floor = settings.min_disk_mib * _MIB
        self.store.open_for_writing()
        self.volumes = Volumes(self.store)
        self.compressor = Compressor(self.store)
        self.pins: dict[str, _OpenPin] = {}
        self.uploaded_bytes = self.served_bytes = 0
        self._sending = KeyedLock()

    @contextmanager
    def writing(self, bounded: bool = True, scope: str | None = None) -> Iterator[BlobPin]:
        """A pin to add blobs under, and then to `hold`. It is abandoned if the block fails."""
        pin = BlobPin(self.store, bounded, scope)
        try:
            yield pin
        except BaseException:
            pin.release(abandon=True)
            raise

    def hold(self, pin: BlobPin, on_abandon: Callable[[], Awaitable[object]] | None = None) -> str:
        """Keep a pin until `release` is given the name that this returns."""
        self.pins[name := uuid.uuid4().hex] = _OpenPin(pin, on_abandon)
        return name

    async def pin(self, digests: set[str]) -> str:
        with self.writing() as pin:
            pin.keep(digests)
        return self.hold(pin)

    async def pinned(self) -> set[str]:
        return self.store.pinned()

    async def release(self, pin: str, abandon: bool = False) -> None:
        if held := self.pins.pop(pin, None):
            held.blobs.release(abandon)
            if abandon and held.on_abandon:
                await held.on_abandon()

    async def needed(self, manifests: list[Manifest]) -> set[str]:
        return await in_thread(gc.needed, self.volumes, manifests)

    async def memory_in_use(self, manifest: Manifest) -> int:
        return await in_thread(gc.occupied, self.volumes, manifest.memory)

    async def collect(self, roots: list[Manifest], candidates: set[str], dry_run: bool = False) -> tuple[int, set[str]]:
        with self.store.collecting():
            return await in_thread(gc.sweep, self.volumes, roots, candidates, dry_run)

    async def compress(self) -> None:
        await self.compressor.include_all()

    async def digests(self) -> set[str]:
        return await in_thread(self.store.digests)

    async def verify(self, present: Manifest, target: Manifest, own: list[str]) -> None:
        await in_thread(gc.verify, self.volumes, present, target, own)

    async def check(self, manifests: dict[str, Manifest]) -> tuple[int, int, dict[str, list[str]]]:
        # With a map cache of its own, which cannot hide a damaged map.
        return await in_thread(gc.check, Volumes(self.store), manifests)

    async def upload(self, digests: set[str]) -> set[str]:
        assert self._claims, "only a server with a repository uploads"
        await self._claims.add(digests)
        return await self.send(digests)

    async def send(self, digests: set[str]) -> set[str]:
        """The second half of an upload. A cluster's hosts do only this, after their API server's claim."""
        waiting, lost = list(digests), set()

        async def work() -> None:
            while waiting:
                try:
                    async with self._sending[digest := waiting.pop()]:  # A second caller finds it there.
                        sent, there = await in_own_thread(self._send, digest)
                        self.uploaded_bytes += sent
                        await in_thread(self.store.mark_evictable, digest, there)
                except BrokenBlob:
                    lost.add(digest)
                except Exception:
                    waiting.clear()
                    raise

        await gather_all(*(work() for _ in waiting[:_UPLOADS_AT_ONCE]))
        return lost

    async def stack_layers(self, layers: list[dict[str, Any]]) -> tuple[Volume, str, list[str]]:
        with self.writing() as pin:
            return await in_thread(self._stack, pin, layers), self.hold(pin), list(pin.digests)

    async def write_image(self, path: Path, manifest: Manifest, config: dict[str, Any]) -> None:
        disk, architecture = files_of(manifest, "Exporting an image"), manifest.compatibility.architecture
        await in_thread(overlaybd_image.write, path, self.volumes, disk, architecture, config)

    async def write_archive(self, path: Path, snapshots: Snapshots, records: bytes) -> None:
        await in_thread(archives.pack, path, self.volumes, snapshots, records)

    async def read_archive(self, path: Path) -> tuple[ArchiveContents, str]:
        try:
            with self.writing() as pin:  # With a map cache of its own, which a malformed map is not left behind in.
                return await in_thread(archives.unpack, path, Volumes(self.store), pin), self.hold(pin)
        except BadFormat as error:
            raise InvalidRequest(f"the archive {error}; `treesearch save` makes one") from error
        except (BrokenBlob, ValidationError) as error:
            cause = error if isinstance(error, BrokenBlob) else "a manifest does not parse"
            raise InvalidRequest(f"the archive has a malformed snapshot: {cause}") from error

    def traffic(self) -> dict[str, int]:
        with self.store.cache.totals() as now:
            sent = {"uploaded_bytes": self.uploaded_bytes, "served_bytes": self.served_bytes}
            return sent | {"cached_bytes": now.used, "fetched_bytes": now.fetched}

    def _send(self, digest: str) -> tuple[int, set[str]]:
        """The bytes sent, and the contents that the repository has under that name."""
        assert self.remote
        remote, here, sent = self.remote, self.store.local_replica(digest), 0
        # A small blob that has never been seen there is almost surely new, and sending costs less than asking.
        is_new = here and here.stored.size < _MIB and self.store.path(digest).exists()
        there = set() if is_new else {copy.content for copy in remote.replicas(digest)}
        if not (there & {digest, here.content} if here else there):
            sent, content = self.store.use(
                digest, lambda copy: (remote.put(digest, copy, self.store.staging), copy.content)
            )
            there.add(content)
        return sent, there

    def _stack(self, pin: BlobPin, layers: list[dict[str, Any]]) -> Volume:
        def checks_itself(layer: Layer) -> bool:
            return layer.hashed or (isinstance(layer.plain, ZFile) and layer.plain.checked)

        registries = Registries(self.store.root / "origins")
        size, digests = 0, [layer["digest"].removeprefix("sha256:") for layer in layers]
        for digest, layer in zip(digests, layers, strict=True):
            if not re.fullmatch("[0-9a-f]{64}", digest):
                raise InvalidRequest(f"{digest[:100]!r} is not a SHA-256 digest")
            if "file" in layer:
                pin.put(Replica(digest, File(Path(layer["file"]))).verified())
            else:
                pin.add_registry_layer(digest, registries.with_location(digest, layer["origin"], layer["size"]))
                if not self.store.use_layer(digest, checks_itself):  # Only its digest can vouch for it: take it all.
                    self.store.use(digest, lambda replica: pin.put(replica.verified()))
            size = self.store.use_layer(digest, lambda opened: opened.size) or size
        if not 0 < size <= _MAX_DISK_BYTES:
            raise InvalidRequest(f"the image's disk has {size} bytes; it must have some, and at most 16 TiB")
        volume = Volume(-(-size // _MIB) * _MIB)
        for digest in digests:
            volume = self.volumes.stack(pin, volume, digest)
        pin.sync()
        return volume
