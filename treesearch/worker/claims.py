"""The first half of every upload: claiming blobs, so that no collection of the repository deletes them."""

import asyncio
import os
import re
import threading
from contextlib import suppress
from pathlib import Path

from storage.concurrency import BackgroundTasks, Batcher, in_own_thread
from storage.repository.claims import Claims
from treesearch.worker.error_mapping import translated

SLOW_SECONDS = 1
"""A call that several uploads share, or take turns at, holds the others up for no longer than this."""


@translated
class ClaimWriter:
    """Writes one server's claims. Call `open` first, once the repository has answered."""

    def __init__(self) -> None:
        self.written = 0
        self.uploaded_ahead: set[str] = set()
        """Blobs that a cluster has claimed and uploaded before their node's commit. The replicator skips them."""
        self._batcher, self._writes = Batcher(self._write, asyncio.Lock()), BackgroundTasks()

    def open(self, claims: Claims, repository: str, server: str) -> None:
        self._claims, self.repository, self.server = claims, repository, server

    async def add(self, digests: set[str]) -> None:
        """Calls that come while a claim is being written share the next."""
        await asyncio.shield(await self._batcher.join(digests))

    async def replace(self, digests: set[str], before: str) -> None:
        """Give up all others that were claimed `before` that key, which the caller took before it listed these."""
        self.uploaded_ahead &= digests
        await in_own_thread(self._claims.replace, digests, before)

    async def _write(self, wanted: list[set[str]]) -> asyncio.Task[None]:
        self.written += 1
        writing = self._writes.start(in_own_thread(self._claims.add, set[str]().union(*wanted)), awaited=True)
        await asyncio.wait([writing], timeout=SLOW_SECONDS)
        return writing


class ClaimNumbers:
    """The numbers of a server's claims, from the first that is free in the repository. It all blocks.

    They tell a data directory from an out-of-date copy of it, such as a restored backup. Both have one name in the
    repository, so the copy would give up the other's claims, and take the other's entries in a tree's log for its own.
    A data directory notes each number before it uses it. One that finds a later claim under its name is a copy.
    """

    def __init__(self, data_dir: Path, server: str, first_free: int) -> None:
        self._file, self.server, self._lock = data_dir / "next-claim", server, threading.Lock()
        noted = None
        with suppress(FileNotFoundError):  # An earlier release noted none.
            noted = re.fullmatch(rb"%s (\d+)\s*" % server.encode(), self._file.read_bytes())
        self.is_copy = bool(noted and int(noted[1]) < first_free)
        self._next = max(first_free, int(noted[1]) if noted else 0)

    def __call__(self) -> int:
        # Written in place, which works on a full disk too.
        with self._lock, open(os.open(self._file, os.O_WRONLY | os.O_CREAT | os.O_DSYNC, 0o600), "wb") as file:
            self._next += 1
            file.write(f"{self.server} {self._next:012}\n".encode())
            return self._next - 1
