"""What happens to sandboxes unasked: their time runs out, they idle, they have spare memory, or their host leaves."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

from treesearch.context import Context
from treesearch.errors import NotFound, TreesearchError
from treesearch.lineage.sandboxes import deadline
from treesearch.sandboxes.runtime import SandboxRuntime
from treesearch.sandboxes.snapshots import SnapshotManager
from treesearch.sandboxes.state import Sandbox, State

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.25
_RETRY_SECONDS = 10


class LifecycleController:
    """It goes by the stored deadlines alone, so they hold across a restart.

    It looks without locks, so each step checks again, under the sandbox's lock, that it is still due.
    """

    def __init__(self, context: Context, runtime: SandboxRuntime, snapshots: SnapshotManager) -> None:
        self._context, self._runtime, self._snapshots = context, runtime, snapshots
        self._table = context.lineage.sandboxes
        self._under_way: set[str] = set()

    async def run(self) -> None:
        runtime = self._runtime
        for tree in self._table.ephemeral.trees():
            self._start(tree, partial(self._snapshots.purge_ephemeral, tree))
        while True:
            for id in self._table.expired():
                self._start(id, partial(runtime.locked, id, self._expire))
            for sandbox in runtime.slots.holders:
                if self._must_move(sandbox):
                    self._start(sandbox.id, partial(runtime.locked, sandbox.id, self._evacuate))
                elif sandbox.due_for_reclaim:
                    self._start(sandbox.id, partial(runtime.locked, sandbox.id, self._reclaim))
                elif sandbox.due_for_freeze:
                    self._start(sandbox.id, partial(runtime.locked, sandbox.id, runtime.freeze))
            if any(sandbox.idle for sandbox in runtime.slots.holders):
                self._start("the hosts", runtime.slots.relieve)
            await asyncio.sleep(_TICK_SECONDS)

    def _start(self, subject: str, work: Callable[[], Awaitable[None]]) -> None:
        """In a task of its own, so that one slow guest delays no other. A subject has one such task at a time."""

        async def attempt() -> None:
            try:
                with suppress(NotFound):
                    await work()
            except Exception as error:
                is_bug = not isinstance(error, TreesearchError)
                log.warning("Could not look after %s, and will try again: %s", subject, error, exc_info=is_bug)
                await asyncio.sleep(_RETRY_SECONDS)
            finally:
                self._under_way.remove(subject)

        if subject not in self._under_way:
            self._under_way.add(subject)
            self._context.background.start(attempt())

    def _must_move(self, sandbox: Sandbox) -> bool:
        """Its host is leaving. A move would cut off a command or a stream, so it waits for them."""
        return bool((vm := sandbox.vm) and not vm.requests and self._context.worker.vms.is_leaving(vm.id))

    async def _evacuate(self, sandbox: Sandbox) -> None:
        if self._must_move(sandbox):
            was_idle = sandbox.idle
            await self._runtime.suspend_or_recover(sandbox, State.EVICTED)
            elsewhere = any(host.state == "ready" for host in await self._context.worker.vms.hosts())
            if elsewhere and not was_idle and sandbox.state is State.EVICTED:
                await self._runtime.wake(sandbox)

    async def _reclaim(self, sandbox: Sandbox) -> None:
        if (vm := sandbox.vm) and sandbox.due_for_reclaim:
            vm.reclaimed = time.monotonic()
            await self._context.worker.vms.reclaim(vm.id)

    async def _expire(self, sandbox: Sandbox) -> None:
        row = sandbox.row
        if row.expires is None or row.expires > time.time():
            return
        if sandbox.state is State.PAUSED or row.options.on_timeout == "delete":
            await self._runtime.delete(sandbox)
            await self._snapshots.purge_ephemeral(row.tree)
        else:
            expires, reboot = deadline(row.options.retention), not row.options.keep_memory
            await self._runtime.suspend_or_recover(sandbox, State.PAUSED, reboot=reboot, expires=expires)
