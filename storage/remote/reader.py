"""Reading a blob from the first place that has a good copy: the store, the cache, then each source in turn."""

import os
import shutil
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from storage.cache import BlobCache, CachedFile, CachedRanges, MeteredSource
from storage.errors import BadFormat, BrokenBlob, StorageError, Unavailable
from storage.formats import zfile
from storage.formats.byte_source import File, InMemory
from storage.formats.lsmt import Layer
from storage.remote.sources import BlobSource, Registries, Replica
from storage.stalls import fetching

T = TypeVar("T")

_OPEN_LAYERS = 2048
_FETCHES_AT_ONCE = 8
_ONE_REQUEST_UP_TO = 40 << 20
_LOOKS = 4
"""A file may go while it is read: when it is compressed, repacked, stored again or moved to the cache."""


class BlobReader:
    """Any process may have one, and its threads may share it."""

    def __init__(self, root: Path, sources: Sequence[BlobSource] = (), cache_limit: int | None = None) -> None:
        self.root, self.sources, self.cache = root, sources, BlobCache(root, cache_limit)
        self.staging = root / "staging"
        self._blobs, self._registries = root / "blobs", Registries(root / "origins")
        self._layers: OrderedDict[str, Layer] = OrderedDict()
        self._layers_lock = threading.Lock()

    def path(self, digest: str) -> Path:
        """Where a blob is for as long as this host may have the only copy."""
        return self._blobs / digest

    def size(self, digest: str) -> int:
        """Of its whole copy on this host, before compression, or 0."""
        return next((plain_size(file, content) for content, file in self._files(digest)), 0)

    def local_replica(self, digest: str) -> Replica | None:
        """Its whole copy on this host, unchecked."""
        return next(self._local(digest), None)

    def read(self, digest: str) -> bytes:
        """The whole of a small blob."""

        def read(replica: Replica) -> bytes:
            data = b"".join(replica.verified())
            if not isinstance(replica.stored, File):
                with suppress(OSError):
                    self.cache.add(self.cache.whole(digest), [data])
            return data

        return self.use(digest, read)

    def use_layer(self, digest: str, use: Callable[[Layer], T]) -> T:
        with self._layers_lock:
            if layer := self._layers.get(digest):
                self._layers.move_to_end(digest)
        if layer:
            try:
                return use(layer)
            except (BadFormat, FileNotFoundError):
                pass  # Its file may since have been repacked, moved or repaired.
            except Unavailable:
                self._forget(digest)  # The next read looks in every place again.
                raise

        def open_and_use(replica: Replica) -> T:
            result = use(layer := Layer(replica.plain()))
            with self._layers_lock:
                self._layers[digest] = layer
                if len(self._layers) > _OPEN_LAYERS:
                    self._layers.popitem(last=False)
            return result

        return self.use(digest, open_and_use, by_range=True)

    def use(self, digest: str, use: Callable[[Replica], T], by_range: bool = False) -> T:
        """Try `use` on each copy until one raises no `BadFormat`. With `by_range`, remote reads are cached."""
        failures: list[StorageError] = []
        for replica in self._replicas(digest, by_range, failures):
            try:
                return use(replica)
            except FileNotFoundError:
                continue
            except BadFormat as error:
                failures.append(BrokenBlob(digest, str(error)))
                if isinstance(replica.stored, CachedFile):
                    self.cache.drop(digest)
            except Unavailable as error:
                failures.append(error)
        raise _worst(digest, failures)

    def use_local(self, digest: str, use: Callable[[Replica], T]) -> T:
        """Like `use`, with only the first copy on this host. Raises `FileNotFoundError` if there is none."""
        for replica in self._local(digest):
            with suppress(FileNotFoundError):
                return use(replica)
        raise FileNotFoundError(digest)

    def prefetch(self, digests: Iterable[str]) -> None:
        """Bring whole blobs into the cache, side by side. Damage is left for the reads that follow to report."""

        def keep(digest: str, replica: Replica) -> None:
            if replica.content == digest and not isinstance(replica.stored, File):
                self.cache.add(self.cache.whole(digest), replica.verified())
                self._forget(digest)

        def fetch(digest: str) -> None:
            with suppress(BrokenBlob, OSError):
                self.use(digest, lambda replica: keep(digest, replica))

        if self.sources and (missing := [digest for digest in digests if not self.size(digest)]):
            with fetching(), ThreadPoolExecutor(_FETCHES_AT_ONCE) as pool:
                list(pool.map(fetch, missing))

    def verify(self, digest: str) -> None:
        """Hash the copy on this host."""
        try:
            self.use_local(digest, lambda replica: sum(map(len, replica.verified())))
        except FileNotFoundError as error:
            raise _worst(digest, []) from error
        except BadFormat as error:
            raise BrokenBlob(digest, str(error)) from error

    def _local(self, digest: str) -> Iterator[Replica]:
        for _ in range(_LOOKS):
            for content, file in self._files(digest):
                yield Replica(content, file, wrapped=zfile.plain_size(file.head, content) is not None)

    def _files(self, digest: str) -> Iterator[tuple[str, File]]:
        """With their contents' hashes. In the order that a blob moves in, so that one on the move is not missed."""
        path = self.path(digest)
        with suppress(FileNotFoundError):
            content = os.readlink(path) if path.is_symlink() else digest
            yield content, File(self.path(content))
        with suppress(FileNotFoundError):
            yield digest, CachedFile(self.cache.whole(digest))

    def _replicas(self, digest: str, by_range: bool, failures: list[StorageError]) -> Iterator[Replica]:
        yield from self._local(digest)
        for source in (*self.sources, self._registries):
            try:
                with fetching():
                    replicas = source.replicas(digest)
            except Unavailable as error:
                failures.append(error)
                continue
            for replica in replicas:
                remote = MeteredSource(self.cache, replica.stored)
                if not by_range:
                    yield replace(replica, stored=InMemory(remote) if remote.size <= _ONE_REQUEST_UP_TO else remote)
                    continue
                known = len(failures)
                yield (cached := replace(replica, stored=CachedRanges(self.cache, digest, replica.content, remote)))
                if any(isinstance(failure, BrokenBlob) for failure in failures[known:]):  # The cache may be at fault.
                    shutil.rmtree(self.cache.pieces(digest), ignore_errors=True)
                    yield cached

    def _forget(self, digest: str) -> None:
        with self._layers_lock:
            self._layers.pop(digest, None)


def plain_size(file: File, content: str) -> int:
    """What a blob's file counts for, which compression does not change."""
    return zfile.plain_size(file.head, content) or file.size


def _worst(digest: str, failures: list[StorageError]) -> StorageError:
    """An outage comes first, since a retry may then find a good copy."""
    outages = [failure for failure in failures if isinstance(failure, Unavailable)]
    return next(iter(outages + failures), BrokenBlob(digest, "is missing from the store"))
