"""The first half of every upload: claiming blobs, so that no collection of the repository deletes them."""

import asyncio

from storage.concurrency import Batcher, in_thread
from storage.repository.claims import Claims
from treesearch.worker.error_mapping import translated


@translated
class ClaimWriter:
    """Writes one server's claims, one at a time. Call `open` first, once the repository has answered."""

    def __init__(self) -> None:
        self.written = 0
        self.uploaded_ahead: set[str] = set()
        """Blobs that a cluster has claimed and uploaded before their node's commit. The replicator skips them."""
        self.lock = asyncio.Lock()
        self._batcher = Batcher(self._write, self.lock)

    def open(self, claims: Claims, repository: str, server: str) -> None:
        self._claims, self.repository, self.server = claims, repository, server

    async def add(self, digests: set[str]) -> None:
        """Calls that come while a claim is being written share the next."""
        await self._batcher.join(digests)

    async def replace(self, digests: set[str]) -> None:
        """Give up all others. The caller has held `lock` since before it listed these."""
        self.uploaded_ahead &= digests
        await in_thread(self._claims.replace, digests)
        self.written = 0

    async def _write(self, wanted: list[set[str]]) -> None:
        self.written += 1
        await in_thread(self._claims.add, set[str]().union(*wanted))
