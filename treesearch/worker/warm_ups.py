"""The forks that are being warmed, so that none is warmed in vain and no step restores a second beside it."""

import asyncio
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from vmm.manifest import Manifest
from vmm.pool import Pool

_WAIT_SECONDS = 2
"""A warm-up that takes longer may be stuck, so a step then starts a fork of its own."""


class WarmUps:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._unclaimed: dict[asyncio.Event, Manifest] = {}
        """Those that no step waits for, oldest first. Each event is set at its end."""

    @contextmanager
    def under_way(self, manifest: Manifest) -> Iterator[None]:
        self._unclaimed[ended := asyncio.Event()] = manifest
        try:
            yield
        finally:
            self._unclaimed.pop(ended, None)
            ended.set()

    def count(self, manifest: Manifest) -> int:
        """The forks that are ready or soon will be. A hot VM that will go stale is not one."""
        ready = [guest.manifest for guest in self._pool.hot_vms if guest.stale_at == math.inf]
        return sum(each.state == manifest.state for each in (*ready, *self._unclaimed.values()))

    async def wait_for_one(self, manifest: Manifest) -> None:
        """If no fork is ready, and one is being warmed. It has already done some of what a restore would."""
        ended = next((event for event, each in self._unclaimed.items() if each.state == manifest.state), None)
        if ended and not any(guest.manifest.state == manifest.state for guest in self._pool.hot_vms):
            del self._unclaimed[ended]
            with suppress(TimeoutError):
                async with asyncio.timeout(_WAIT_SECONDS):
                    await ended.wait()
