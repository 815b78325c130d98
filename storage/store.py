"""A folder of immutable blobs named by SHA-256. Every durable write of a blob goes through here."""

import hashlib
import json
import os
import shutil
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from storage.cache import staged_in
from storage.errors import BrokenBlob
from storage.formats import zfile
from storage.formats.byte_source import File
from storage.formats.lsmt import Parts
from storage.remote.reader import BlobReader, plain_size
from storage.remote.sources import BlobSource, Replica
from storage.space import HEADROOM, DiskSpace


class Store(BlobReader):
    """One process writes, and its threads may share this object."""

    def __init__(self, root: Path, sources: Sequence[BlobSource] = (), cache_limit: int | None = None) -> None:
        super().__init__(root, sources, cache_limit)
        self.space = DiskSpace(root, shrink_cache=self.cache.shrink)
        self.on_put: Callable[[str], None] = lambda digest: None
        """Told of each blob that has been written, in the writer's thread."""
        self._lock = threading.Lock()
        self._pinned: Counter[str] = Counter()
        self._protected: set[str] | None = None
        self._provisional: set[str] = set()
        """Blobs that were new, and that nothing but pins has needed since."""

    def open_for_writing(self) -> None:
        """Become the writer: make the folders, and drop what a crash left half written."""
        shutil.rmtree(self.staging, ignore_errors=True)
        for folder in (self._blobs, self.staging, self._registries.folder):
            folder.mkdir(parents=True, exist_ok=True)
        self.cache.reset()
        sync(self.root)

    def digests(self) -> set[str]:
        """The names that this host has anything under. A repacked layer goes by the name of the link to it."""
        return self.unevictable() | self.cache.digests() | set(os.listdir(self._registries.folder))

    def unevictable(self) -> set[str]:
        """The names that this host may have the only copy under."""
        entries = list(os.scandir(self._blobs))
        return {entry.name for entry in entries} - {os.readlink(entry) for entry in entries if entry.is_symlink()}

    def pinned(self) -> set[str]:
        with self._lock:
            return set(self._pinned)

    def is_pinned(self, digest: str) -> bool:
        return digest in self._pinned

    def files(self) -> set[str]:
        """The names of the whole blobs on this host, and of the layers that answer for repacked ones."""
        return {*os.listdir(self._blobs), *self.cache.digests()}

    def file(self, name: str) -> Path | None:
        """Where that one is now, unless it is a link."""
        places = self.path(name), self.cache.whole(name)
        return next((path for path in places if path.is_file() and not path.is_symlink()), None)

    def swap(self, name: str, smaller: BinaryIO, used_ns: int) -> None:
        """Put another form of the same contents in the place of a file, if that is still here.

        The folder needs no sync, since a crash may leave either. The file keeps its time, which the cache evicts by.
        """
        with staged_in(self.staging) as staged:
            with staged.open("wb") as file:
                shutil.copyfileobj(smaller, file)
            os.utime(staged, ns=(used_ns, used_ns))
            sync(staged)
            with self._lock:
                if (path := self.file(name)) == self.path(name):
                    staged.rename(path)
                elif path:
                    self.cache.swap(staged, path)

    def mark_evictable(self, digest: str, elsewhere: set[str]) -> None:
        """Let a blob be evicted from now on, if the contents that a source has of it cover what is here."""
        with self._lock, suppress(FileNotFoundError):
            path = self.path(digest)
            if not path.is_symlink():
                if digest in elsewhere:
                    self.cache.adopt(path, self.cache.whole(digest))
            elif elsewhere & {digest, os.readlink(path)}:
                self._replace(digest, None)

    def repair(self, digest: str) -> None:
        """Replace a damaged copy from a source. If there is no copy here, see that a source has one."""

        def restore(replica: Replica) -> None:
            if replica.content != digest:
                self.repack(digest, [b"".join(replica.verified())])
                return
            with BlobPin(self) as pin:
                pin.put(replica.verified())

        if not self.local_replica(digest):
            return self.use(digest, lambda replica: None)
        try:
            self.verify(digest)
        except BrokenBlob:
            self.use(digest, restore)
            self.verify(digest)

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Protects whatever is pinned at any time in the block: a snapshot committed meanwhile is no root."""
        with self._lock:
            self._protected = set(self._pinned)
        try:
            yield
        finally:
            self._protected = None

    def is_protected(self, digest: str) -> bool:
        return digest in (self._pinned if self._protected is None else self._protected)

    def delete(self, digest: str) -> int:
        """Remove a blob unless it is protected, and return the bytes freed."""
        with self._lock:
            if self.is_protected(digest):
                return 0
            size = self.size(digest)
            self._replace(digest, None)
            self._forget(digest)
            self.cache.drop(digest)
            (self._registries.folder / digest).unlink(missing_ok=True)
            return size

    def repack(self, digest: str, parts: Parts) -> int:
        """Let a smaller layer answer for `digest`, through a link, so that no map has to change."""
        with BlobPin(self) as pin, staged_in(self.staging) as link:
            # Left plain, a part of a compressed layer could take more of the disk than the whole did.
            here = self.local_replica(digest)
            smaller = pin.put_compressed(parts) if here and here.wrapped else pin.put(parts)
            pin.sync()
            link.symlink_to(smaller)
            with self._lock:
                if self.is_protected(digest) or not self.path(digest).exists():
                    if self.path(digest).resolve() != self.path(smaller).resolve():
                        self.path(smaller).unlink()
                    return 0
                self._forget(digest)
                self._provisional.discard(smaller)  # Once the link may be in place, no failure may remove its target.
                return self._replace(digest, link) - self.size(smaller)

    def _replace(self, digest: str, new: Path | None) -> int:
        """Put `new` or nothing under a name, and return the size of what was there."""
        path = self.path(digest)
        repacked = path.resolve() if path.is_symlink() else None
        size = plain_size(File(path), (repacked or path).name) if path.exists() else 0
        if new:
            new.rename(path)
        else:
            path.unlink(missing_ok=True)
        if repacked and repacked != path.resolve():
            sync(self._blobs)  # A crash must not bring the link back without its target.
            repacked.unlink(missing_ok=True)
        return size


class BlobPin:
    """Adds blobs to a store, and keeps collection away from them until something durable names them."""

    def __init__(self, store: Store, bounded: bool = False, scope: str | None = None) -> None:
        """One that is `bounded` fails rather than store much in the room that `store.space` keeps.

        What is written under pins with the same `scope` may share sectors, and `new_bytes` shows that it did.
        """
        self.store, self._bounded, self.scope = store, bounded, scope
        self.digests: list[str] = []
        self.new_bytes = 0

    def put(self, parts: Iterable[bytes | memoryview]) -> str:
        hasher = hashlib.sha256()
        with staged_in(self.store.staging) as staged:
            with staged.open("wb") as file:
                for part in parts:
                    if self._bounded:
                        size = memoryview(part).nbytes
                        self.store.space.require(self.new_bytes + file.tell() + size, HEADROOM + size)
                    hasher.update(part)
                    file.write(part)
            digest = self._publish(staged, hasher.hexdigest())
        self.store.on_put(digest)
        return digest

    def put_compressed(self, parts: Parts) -> str:
        digest = hashlib.sha256(plain := b"".join(parts)).hexdigest()
        with staged_in(self.store.staging) as staged:
            with staged.open("wb") as file:
                zfile.write(file, [plain], zfile.STORED_LEVEL, digest)
            return self._publish(staged, digest)

    def link(self, file: Path, digest: str) -> None:
        """Add a file whose digest is known, sharing its bytes where the file system allows."""
        with staged_in(self.store.staging) as staged:
            try:
                os.link(file, staged)
            except OSError:
                shutil.copyfile(file, staged)
            self._publish(staged, digest)

    def keep(self, digests: Iterable[str]) -> None:
        """Pin blobs that are stored already, here or at a source."""
        with self.store._lock:
            for digest in digests:
                self._pin(digest)
                self.store._provisional.discard(digest)

    def borrow(self, digest: str) -> bool:
        """Count another's layer among this pin's, unless it has left this host or been repacked."""
        with self.store._lock:
            here = self.store.local_replica(digest)
            if (whole := bool(here and here.content == digest)) and digest not in self.digests:
                self._pin(digest)
            return whole

    def add_registry_layer(self, digest: str, locations: object) -> None:
        """Add a third-party layer that stays in its registry."""
        self.keep([digest])
        folder = self.store._registries.folder
        with staged_in(self.store.staging) as staged:
            staged.touch(0o600)  # It may hold the registry's password.
            staged.write_text(json.dumps(locations))
            sync(staged)
            staged.rename(folder / digest)
        sync(folder)
        self.store._forget(digest)

    def sync(self) -> None:
        """Make the names durable. The contents already are."""
        sync(self.store._blobs)

    def release(self, abandon: bool = False) -> None:
        """With `abandon`, nothing will name these blobs, so remove those that no one else has stored or borrowed."""
        store = self.store
        with store._lock:
            for digest in self.digests:
                if not abandon:
                    store._provisional.discard(digest)
                store._pinned[digest] -= 1
                if not store._pinned[digest]:
                    del store._pinned[digest]
                    if digest in store._provisional:
                        store._provisional.remove(digest)
                        store._replace(digest, None)
        self.digests = []

    def __enter__(self) -> "BlobPin":
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        self.release(abandon=failure is not None)

    def _publish(self, staged: Path, digest: str) -> str:
        """Replaces any blob of that name, which repairs a damaged one and makes a repacked one whole."""
        sync(staged)
        store, size = self.store, plain_size(File(staged), digest)
        with store._lock:
            self._pin(digest)
            if replaced := store._replace(digest, staged):
                store._provisional.discard(digest)
            else:
                store._provisional.add(digest)
            self.new_bytes += max(0, size - replaced)
        return digest

    def _pin(self, digest: str) -> None:
        self.digests.append(digest)
        self.store._pinned[digest] += 1
        if self.store._protected is not None:
            self.store._protected.add(digest)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
