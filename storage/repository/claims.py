"""Collecting a repository that many servers use, with no lock.

A server writes a claim on some blobs, then looks for sweeps. A collector writes a sweep of the blobs that it means to
delete, then looks for claims. Whichever writes second sees the other, and gives way.
"""

import io
import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

from tenacity import retry, retry_if_exception_type

from storage.errors import Unavailable, Unconditional
from storage.repository.blobs import RepositoryBlobs
from storage.repository.contract import ObjectInfo, Repository
from storage.repository.folder import STAGING

LAPSE_SECONDS = 30 * 86400
"""A server that has been silent this long is taken to be gone."""
_STALE_SECONDS = 3600
"""After this, a sweep or a claim on everything is that of a server that crashed."""
_SWEEP_SECONDS = 1200
_DELETES_AT_ONCE = 1000
_EVERYTHING = ".everything"


def first_free(repository: Repository, server: str) -> int:
    """A newer claim sorts later, so a listing that misses a deleted one finds its replacement."""
    claims = repository.entries(f"claims/{server}")
    return int(claims[-1].key.rpartition("/")[2].removesuffix(_EVERYTHING)) + 1 if claims else 0


class Claims:
    """One server's. Its threads may share it."""

    def __init__(self, repository: Repository, server: str, number: Callable[[], int] | None = None) -> None:
        self._repository, self._folder, self._sweep = repository, f"claims/{server}", f"sweeps/{server}"
        self._number = number or itertools.count(first_free(repository, server)).__next__

    def add(self, digests: set[str]) -> None:
        """Once this returns, any of these blobs that is in the repository, or is put there, stays."""
        key = self._write(digests)
        for sweep in self._repository.entries("sweeps"):
            with suppress(FileNotFoundError):
                if self._now(key) - sweep.modified < _STALE_SECONDS and digests & self._read(sweep.key):
                    raise Unavailable(f"a collection of {self._repository} is deleting blobs that are needed again")

    def next_key(self) -> str:
        """It sorts after every claim that was made so far, and before all that follow."""
        return f"{self._folder}/{self._number():012}"

    def replace(self, digests: set[str], before: str | None = None) -> None:
        """Give up all but these. With a `next_key` from before they were listed, claims made since then stay."""
        key = self._write(digests)
        older = [entry.key for entry in self._repository.entries(self._folder) if entry.key < (before or key)]
        self._repository.delete([*older, self._sweep])

    @contextmanager
    def reading(self) -> Iterator[set[str]]:
        """Holds collection off while a tree is read. Its blobs, put in the set, are claimed on exit."""
        key, digests = None, set[str]()
        with suppress(Unconditional):  # A server that may not write reads without a claim.
            key = self._write([], _EVERYTHING)
        if not key:
            yield digests
            return
        try:
            yield digests
            self._write(digests)
        finally:
            self._repository.delete([key])

    def collect(self, in_trees: Callable[[], set[str]]) -> int:
        """Delete the blobs that no server claims and no stored tree needs, and return their bytes."""
        now = self._now(self._write([]))
        # Claims come first: a server gives one up only after a tree has come to name the blob.
        stored, kept = RepositoryBlobs(self._repository).stored(), self._claimed(now) | in_trees()
        garbage = [(digest, entry) for digest, entry in stored if digest not in kept]
        freed, deadline = 0, time.monotonic() + _SWEEP_SECONDS
        try:
            self._put(self._sweep, {digest for digest, _ in garbage})
            kept = self._claimed(now) | in_trees() if garbage else kept
            entries = [entry for digest, entry in garbage if digest not in kept]
            entries += [entry for entry in self._repository.entries(STAGING) if now - entry.modified > 86400]
            while entries and time.monotonic() < deadline:
                batch, entries = entries[:_DELETES_AT_ONCE], entries[_DELETES_AT_ONCE:]
                self._repository.delete(entry.key for entry in batch)
                freed += sum(entry.size for entry in batch)
        finally:
            self._repository.delete([self._sweep])
        return freed

    @retry(retry=retry_if_exception_type(FileNotFoundError))  # A claim was replaced meanwhile.
    def _claimed(self, now: float) -> set[str]:
        servers: dict[str, list[ObjectInfo]] = defaultdict(list)
        for entry in self._repository.entries("claims"):
            if entry.key.endswith(_EVERYTHING) and now - entry.modified < _STALE_SECONDS:
                raise Unavailable(f"a server is opening a tree from {self._repository}; collect again shortly")
            servers[entry.key.split("/")[1]].append(entry)
        live = [claims for claims in servers.values() if now - claims[-1].modified < LAPSE_SECONDS]
        return {digest for claims in live for entry in claims for digest in self._read(entry.key)}

    def _write(self, digests: Iterable[str], suffix: str = "") -> str:
        self._put(key := self.next_key() + suffix, digests)
        return key

    def _put(self, key: str, digests: Iterable[str]) -> None:
        self._repository.put(key, io.BytesIO("\n".join(digests).encode()))

    def _read(self, key: str) -> set[str]:
        return set(self._repository.read(key).decode(errors="replace").split())

    def _now(self, just_written: str) -> float:
        if entry := self._repository.stat(just_written):
            return entry.modified
        raise Unavailable(f"{self._repository} does not show what was just written to it")
