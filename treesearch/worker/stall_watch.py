"""Telling a timeout that a guest has earned from one that its host caused. A step in good time asks nothing."""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

from storage.concurrency import alongside, in_thread
from storage.stalls import GRACE, HEARTBEAT, Stalls, total
from treesearch.errors import Unreachable
from vmm import process
from vmm.runtime import Guest

T = TypeVar("T")

_LOOK_EVERY = 5.0


async def beat(stalls: Stalls) -> None:
    """Until cancelled, record when the event loop stands still."""
    while True:
        with stalls.during(GRACE):
            await asyncio.sleep(HEARTBEAT)


async def blame(instance: Guest, began: float, timeout: float, through_loop: bool = True) -> None:
    """For work that has run out of time: raises if the host took too much of it.

    A tenth of the timeout is too much to lose. A short one may lose more, since any cold start fetches a little.
    """
    most = min(max(timeout / 10, 1), timeout / 2)
    spans = instance.stalls(began, through_loop)
    if total(spans) > most:  # The disk server is not asked, since it may still be stopped.
        cause = "a part of the server stood still for {:.1f} s"
    elif total(spans := spans + await in_thread(instance.disk_stalls, began)) > most:
        cause = "its disk waited {:.1f} s for the server, a repository, a registry or another host"
    else:
        return
    raise Unreachable(f"the action did not end within its {timeout:g} s, but {cause.format(total(spans))}; try again")


async def watching(instance: Guest, work: Coroutine[Any, Any, T]) -> T:
    """Give `work` up if the monitor or the disk server stays away, however long its own timeout is."""
    async with alongside(work) as task:
        while not (await asyncio.wait([task], timeout=_LOOK_EVERY))[0]:
            if instance.stopped_seconds > process.TIMEOUT:
                raise Unreachable(f"the guest's monitor has been stopped for over {process.TIMEOUT:g} s")
            await in_thread(instance.check)
        return task.result()
