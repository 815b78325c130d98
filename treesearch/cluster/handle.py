"""One actor, as the API server sees it."""

import asyncio
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from storage.concurrency import Batcher
from treesearch.cluster.actor import HostInfo
from treesearch.cluster.attachment import Attachment
from treesearch.errors import HostLost, Unreachable
from treesearch.worker import Capture
from treesearch.worker.claims import SLOW_SECONDS

_PEERS_FRESH_SECONDS = 10
_SMALL_BYTES = 4 << 20
_SPREAD = 4
"""A host that holds this part of its `max_vms` counts as busy, even if they are all idle."""


@dataclass(eq=False)
class WorkerHandle:
    """It lasts for one unbroken attachment. After any failure the host comes back as a new object, without VMs."""

    id: str
    cpus: float
    attachment: Attachment
    info: HostInfo
    vms: dict[str, list[Capture]] = field(default_factory=dict)
    """Its open VMs, each with the captures of it that have yet to reach the repository."""
    unsent: set[str] = field(default_factory=set)
    """Blobs that it made, and that have yet to reach the repository."""
    pinned: dict[str, Capture] = field(default_factory=dict)
    """The captures that it still has pinned, by their pin there."""
    working: int = 0
    doing: Counter[str] = field(default_factory=Counter)
    """Of that work, what needs no VM of its own: "commands" in open VMs, and the "uploads" of steps that have ended."""
    _peers_told: tuple[list[str], float] = ([], 0)

    def __post_init__(self) -> None:
        self.call, self.gone = self.attachment.call, self.attachment.gone
        self._small_sends = Batcher(self._send)

    @property
    def guests(self) -> int:
        return len(self.vms) + self.working - self.doing.total()

    @property
    def full(self) -> bool:
        return self.guests >= self.info.max_vms

    @property
    def load(self) -> float:
        """From 1 on, it is busy."""
        return max(self.working / self.cpus, _SPREAD * len(self.vms) / self.info.max_vms)

    @contextmanager
    def at_work(self) -> Iterator[None]:
        self.working += 1
        try:
            yield
        finally:
            self.working -= 1

    @contextmanager
    def without_vm(self, work: str) -> Iterator[None]:
        self.doing[work] += 1
        try:
            yield
        finally:
            self.doing[work] -= 1

    # A call costs the API server more than all else that a step does, so these two are spared where they can be.

    async def set_peers(self, peers: list[str]) -> None:
        if peers != self._peers_told[0] or time.monotonic() > self._peers_told[1]:
            await self.call("set_peers", peers)
            self._peers_told = peers, time.monotonic() + _PEERS_FRESH_SECONDS

    async def send(self, digests: set[str]) -> set[str]:
        """Have it send claimed blobs to the repository. Returns those that arrived, or none if it goes down.

        The same call releases its pins on them. Small captures share a call.
        """
        whole = [capture for capture in self.pinned.values() if digests.issuperset(capture.blobs)]
        small = whole and sum(capture.size.stored for capture in whole) < _SMALL_BYTES
        item = digests, [capture.pin for capture in whole]
        with suppress(HostLost):
            return digests - await (self._send_shared(item) if small else self._send([item]))
        return set()

    async def _send_shared(self, item: tuple[set[str], list[str]]) -> set[str]:
        """If that call is slow or fails, another capture may be the cause, so this one goes on alone."""
        with suppress(TimeoutError, Unreachable):
            async with asyncio.timeout(SLOW_SECONDS):
                return await self._small_sends.join(item)
        return await self._send([item])

    async def _send(self, batch: list[tuple[set[str], list[str]]]) -> set[str]:
        digests, pins = {each for blobs, _ in batch for each in blobs}, [pin for _, pins in batch for pin in pins]
        lost: set[str] = await self.call("send", digests, pins)
        self.unsent -= digests
        for pin in [] if lost else pins:
            self.pinned.pop(pin, None)
        return lost
