"""One actor, as the API server sees it."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from treesearch.cluster.actor import HostInfo
from treesearch.cluster.attachment import Attachment
from treesearch.errors import HostLost
from treesearch.worker import Capture

_PEERS_FRESH_SECONDS = 10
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

    async def set_peers(self, peers: list[str]) -> None:
        if peers != self._peers_told[0] or time.monotonic() > self._peers_told[1]:
            await self.call("set_peers", peers)
            self._peers_told = peers, time.monotonic() + _PEERS_FRESH_SECONDS

    async def send(self, digests: set[str], pin: str | None = None) -> set[str]:
        """Have it send claimed blobs to the repository. Returns those that arrived, or none if it goes down.

        If they are all that its `pin` holds, the same call releases that.
        """
        capture = self.pinned.get(pin or "")
        pins = [capture.pin] if capture and digests.issuperset(capture.blobs) else []
        with suppress(HostLost):
            lost: set[str] = await self.call("send", digests, pins)
            self.unsent -= digests
            if pins and not lost:
                self.pinned.pop(pins[0], None)
            return digests - lost
        return set()
