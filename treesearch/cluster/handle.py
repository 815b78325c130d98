"""One actor, as the API server sees it."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from storage.concurrency import Batcher
from treesearch.cluster.actor import HostInfo
from treesearch.cluster.attachment import Attachment
from treesearch.worker import Capture

_REMEMBERS_SECONDS = 10
_SMALL_BYTES = 4 << 20
_SPREAD = 4
"""A host that holds this part of its `max_vms` counts as busy, even if they are all idle."""


@dataclass(eq=False)
class WorkerHandle:
    """It stands for one unbroken attachment. After any failure the host comes back as a new object, without VMs."""

    id: str
    name: str
    cpus: float
    attachment: Attachment
    welcome: HostInfo
    vms: dict[str, list[Capture]] = field(default_factory=dict)
    """Its open VMs, each with the captures that it stands on and that have yet to reach the repository."""
    unsent: set[str] = field(default_factory=set)
    """Blobs of recorded nodes that have yet to reach the repository."""
    working: int = 0
    _introduced: tuple[list[str], float] = ([], 0)

    def __post_init__(self) -> None:
        self._securing: Batcher[tuple[str, set[str]], set[str]] = Batcher(partial(self.call, "secure"))

    @property
    def gone(self) -> asyncio.Event:
        return self.attachment.gone

    @property
    def full(self) -> bool:
        return len(self.vms) + self.working >= self.welcome.max_vms

    @property
    def load(self) -> float:
        """From 1 on, it is busy."""
        return max(self.working / self.cpus, _SPREAD * len(self.vms) / self.welcome.max_vms)

    @contextmanager
    def at_work(self) -> Iterator[None]:
        self.working += 1
        try:
            yield
        finally:
            self.working -= 1

    # A call costs the API server more than all else that a step does, so these two are spared where they can be.

    async def set_peers(self, peers: list[str]) -> None:
        if peers != self._introduced[0] or time.monotonic() > self._introduced[1]:
            await self.call("set_peers", peers)
            self._introduced = peers, time.monotonic() + _REMEMBERS_SECONDS

    async def secure(self, capture: Capture) -> set[str]:
        """Have it uploaded and released, and return the blobs that were lost. A large one holds up no other."""
        item, small = (capture.pin, blobs := set(capture.blobs)), capture.size.stored < _SMALL_BYTES
        return blobs.intersection(await (self._securing.join(item) if small else self.call("secure", [item])))

    async def call(self, method: str, /, *arguments: Any, **options: Any) -> Any:
        return await self.attachment.call(method, *arguments, **options)
