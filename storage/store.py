"""A folder of immutable blobs named by SHA-256. Every durable write of a blob goes through here."""

import hashlib
import os
import shutil
import threading
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import TypeVar

from storage.errors import BadFormat, BrokenBlob
from storage.layer import Layer, Parts
from storage.sources import File

T = TypeVar("T")


class Store:
    """Any process may read. One process writes, and its threads may share this object."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._blobs, self._staging = root / "blobs", root / "staging"
        self._layer = lru_cache(2048)(lambda digest: Layer(File(self.path(digest))))
        self._lock = threading.Lock()
        self._leased: Counter[str] = Counter()
        self._spared: set[str] | None = None
        self._sole_maker: dict[str, Lease] = {}

    def claim(self) -> None:
        """Become the writer: make the folders, and drop what a crash left half written."""
        shutil.rmtree(self._staging, ignore_errors=True)
        for folder in (self._blobs, self._staging):
            folder.mkdir(parents=True, exist_ok=True)
        sync(self.root)

    def path(self, digest: str) -> Path:
        return self._blobs / digest

    def digests(self) -> set[str]:
        """The names that a snapshot may use. A repacked layer goes by the name of the link to it."""
        entries = list(os.scandir(self._blobs))
        return {entry.name for entry in entries} - {os.readlink(entry) for entry in entries if entry.is_symlink()}

    def size(self, digest: str) -> int:
        try:
            return self.path(digest).stat().st_size
        except FileNotFoundError:
            return 0

    def read(self, digest: str) -> bytes:
        """The whole of a small blob."""
        with _blaming(digest):
            data = self.path(digest).read_bytes()
            _require_digest(hashlib.sha256(data).hexdigest(), digest)
        return data

    def use_layer(self, digest: str, use: Callable[[Layer], T]) -> T:
        with _blaming(digest):
            try:
                return use(self._layer(digest))
            except BadFormat:  # The cached index may be that of a file since repacked or repaired.
                self._layer.cache_clear()
                return use(self._layer(digest))

    def verify(self, digest: str) -> None:
        path = self.path(digest).resolve()
        with _blaming(digest), path.open("rb") as file:
            _require_digest(hashlib.file_digest(file, "sha256").hexdigest(), path.name)

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Spares whatever is leased at any time in the block: a snapshot committed meanwhile is not among the roots."""
        with self._lock:
            self._spared = set(self._leased)
        try:
            yield
        finally:
            self._spared = None

    def is_spared(self, digest: str) -> bool:
        return digest in (self._leased if self._spared is None else self._spared)

    def delete(self, digest: str) -> int:
        """Remove a blob unless it is spared, and return the bytes freed."""
        with self._lock:
            return 0 if self.is_spared(digest) else self._replace(digest, None)

    def repack(self, digest: str, parts: Parts) -> int:
        """Let a smaller layer answer for `digest`, through a link, so that no map has to change."""
        with Lease(self) as lease:
            smaller = lease.put(parts)
            lease.sync()
            link = self._staging / uuid.uuid4().hex
            link.symlink_to(smaller)
            with self._lock:
                if self.is_spared(digest):
                    link.unlink()
                    self.path(smaller).unlink()
                    return 0
                self._layer.cache_clear()
                return self._replace(digest, link) - self.size(smaller)

    def _replace(self, digest: str, new: Path | None) -> int:
        """Put `new` or nothing under a name, and return the size of what was there."""
        path, size = self.path(digest), self.size(digest)
        repacked = path.resolve() if path.is_symlink() else None
        if new:
            new.rename(path)
        else:
            path.unlink(missing_ok=True)
        if repacked and repacked != path.resolve():
            sync(self._blobs)  # A crash must not bring the link back without its target.
            repacked.unlink(missing_ok=True)
        return size


class Lease:
    """Adds blobs to a store, and keeps collection away from them until something durable names them."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.digests: list[str] = []
        self.new_bytes = 0

    def put(self, parts: Parts) -> str:
        hasher = hashlib.sha256()
        with self._staged() as staged:
            with staged.open("wb") as file:
                for part in parts:
                    hasher.update(part)
                    file.write(part)
            return self._publish(staged, hasher.hexdigest())

    def link(self, file: Path, digest: str) -> None:
        """Add a file whose digest is known, sharing its bytes where the file system allows."""
        with self._staged() as staged:
            try:
                os.link(file, staged)
            except OSError:
                shutil.copyfile(file, staged)
            self._publish(staged, digest)

    def sync(self) -> None:
        """Make the names durable. The contents already are."""
        sync(self.store._blobs)

    def release(self, abandon: bool = False) -> None:
        """With `abandon`, nothing will name these blobs, so remove those that no one else has stored."""
        store = self.store
        with store._lock:
            for digest in self.digests:
                if store._sole_maker.pop(digest, None) is self and abandon:
                    store._replace(digest, None)
            store._leased -= Counter(self.digests)
        self.digests = []

    def __enter__(self) -> "Lease":
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        self.release(abandon=failure is not None)

    @contextmanager
    def _staged(self) -> Iterator[Path]:
        staged = self.store._staging / uuid.uuid4().hex
        try:
            yield staged
        finally:
            with suppress(FileNotFoundError):
                staged.unlink()

    def _publish(self, staged: Path, digest: str) -> str:
        """Replaces any blob of that name, which mends a damaged one and makes a repacked one whole."""
        sync(staged)
        store, size = self.store, staged.stat().st_size
        with store._lock:
            self.digests.append(digest)
            store._leased[digest] += 1
            if store._spared is not None:
                store._spared.add(digest)
            if replaced := store._replace(digest, staged):
                store._sole_maker.pop(digest, None)
            else:
                store._sole_maker[digest] = self
            self.new_bytes += max(0, size - replaced)
        return digest


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _require_digest(actual: str, expected: str) -> None:
    if actual != expected:
        raise BadFormat("is damaged: its contents do not match its name")


@contextmanager
def _blaming(digest: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise BrokenBlob(digest, "is missing from the store") from error
    except BadFormat as error:
        raise BrokenBlob(digest, str(error)) from error
