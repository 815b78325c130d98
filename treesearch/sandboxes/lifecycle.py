"""What happens to sandboxes unasked: their time runs out, they idle, they have spare memory, or their host leaves."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

from storage.concurrency import uncancellable
from treesearch.context import Context
from treesearch.errors import NotFound, TreesearchError
from treesearch.lineage.sandboxes import SandboxRow, after
from treesearch.sandboxes.runtime import SandboxRuntime
from treesearch.sandboxes.snapshots import SnapshotManager

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.25
_RETRY_SECONDS = 10


class LifecycleController:
    """It goes by the stored deadlines alone, so they hold across a restart."""

    def __init__(self, context: Context, vms: SandboxRuntime, snapshots: SnapshotManager) -> None:
        self._context, self._vms, self._snapshots = context, vms, snapshots
        self._records = context.lineage.sandboxes
        self._under_way: set[str] = set()

    async def run(self) -> None:
        for tree in self._records.transients.trees():
            self._attend(tree, partial(self._snapshots.tidy, tree))
        while True:
            for sandbox in self._records.expired():
                self._attend(sandbox, partial(self._expire, sandbox))
            for sandbox in filter(self._is_leaving, self._vms.live):
                self._attend(sandbox, partial(self._vms.locked, sandbox, self._evacuate))
            for sandbox in (sandbox for sandbox, live in self._vms.live.items() if live.due_for_reclaim):
                self._attend(sandbox, partial(self._vms.locked, sandbox, lambda entry: self._vms.reclaim(entry.id)))
            idle = {sandbox: live for sandbox, live in self._vms.live.items() if live.idle}
            for sandbox in (sandbox for sandbox, live in idle.items() if not live.frozen):
                self._attend(sandbox, partial(self._vms.locked, sandbox, lambda entry: self._vms.freeze(entry.id)))
            if idle:
                self._attend("the hosts", lambda: uncancellable(self._vms.relieve()))
            await asyncio.sleep(_TICK_SECONDS)

    def _attend(self, subject: str, work: Callable[[], Awaitable[Any]]) -> None:
        """In a task of its own, so that one slow guest delays no other."""

        async def attend() -> None:
            try:
                with suppress(NotFound):
                    await work()
            except TreesearchError as error:
                log.warning("Could not look after %s, and will try again: %s", subject, error)
                await asyncio.sleep(_RETRY_SECONDS)
            finally:
                self._under_way.remove(subject)

        if subject not in self._under_way:
            self._under_way.add(subject)
            self._context.background.start(attend())

    def _is_leaving(self, sandbox: str) -> bool:
        """A move would cut off a command or a stream, so it waits for them."""
        live = self._vms.live.get(sandbox)
        return bool(live and not live.users and self._context.worker.vms.is_leaving(live.vm))

    async def _evacuate(self, entry: SandboxRow) -> None:
        if self._is_leaving(entry.id):
            awake = not self._vms.live[entry.id].idle
            await self._vms.retire(entry.id, dormant=True)
            elsewhere = any(host.state == "ready" for host in await self._context.worker.vms.hosts())
            if awake and elsewhere and self._records.entry(entry.id).dormant:
                await self._vms.running(entry.id)

    async def _expire(self, sandbox: str) -> None:
        async def expire(entry: SandboxRow) -> None:
            options = entry.options
            if entry.expires is None or entry.expires > time.time():
                return
            if entry.paused_by_user or options.on_timeout == "delete":
                await self._vms.delete(sandbox)
                await self._snapshots.tidy(entry.tree)
            else:
                expires, reboot = after(options.retention), not options.keep_memory
                await self._vms.retire(sandbox, dormant=False, reboot=reboot, expires=expires)

        await self._vms.locked(sandbox, expire)
