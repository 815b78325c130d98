"""What happens to sandboxes unasked: their time runs out, they idle, others need room, or their host leaves."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from treesearch.context import Context
from treesearch.errors import NotFound, TreesearchError
from treesearch.lineage.sandboxes import deadline
from treesearch.sandboxes.runtime import SandboxRuntime, locked
from treesearch.sandboxes.snapshots import SnapshotManager
from treesearch.sandboxes.state import Sandbox, SandboxVm, State
from treesearch.vm_queue import Ticket

log = logging.getLogger(__name__)

RECLAIM_EVERY = 60.0
"""Seconds. A sandbox with a shorter life is never asked for its memory, unless it is frozen."""
_TICK_SECONDS = 0.25
_RETRY_SECONDS = 10


class LifecycleController:
    """It goes by the stored deadlines alone, so they hold across a restart.

    It looks without locks, so each step checks again, under the sandbox's lock, that it is still due.
    """

    def __init__(self, context: Context, runtime: SandboxRuntime, snapshots: SnapshotManager) -> None:
        self._context, self._runtime, self._snapshots = context, runtime, snapshots
        self._table, self._vms = context.lineage.sandboxes, context.worker.vms
        self._under_way: set[str] = set()

    async def run(self) -> None:
        admission = self._runtime.admission
        for tree in self._table.ephemeral.trees():
            self._start(tree, self._snapshots.purge_ephemeral)
        while True:
            for id in self._table.expired():
                self._start(id, self._expire)
            for sandbox in filter(self._due, admission.running):
                self._start(sandbox.id, self._do_what_is_due)
            if leaving := admission.in_the_way(each for each in admission.unlocked() if each.id not in self._under_way):
                self._start(leaving.id, self._make_room)
            elif any(vm.idle for vm in admission.vms()):
                self._start("the hosts", self._relieve)
            await asyncio.sleep(_TICK_SECONDS)

    def _start(self, subject: str, work: Callable[[str], Awaitable[None]]) -> None:
        """In a task of its own, so that one slow guest delays no other. A subject has one such task at a time."""

        async def attempt() -> None:
            try:
                with suppress(NotFound):
                    await work(subject)
            except Exception as error:
                is_bug = not isinstance(error, TreesearchError)
                log.warning("Could not look after %s, and will try again: %s", subject, error, exc_info=is_bug)
                await self._context.background.back_off(_RETRY_SECONDS)
            finally:
                self._under_way.remove(subject)

        if subject not in self._under_way:
            self._under_way.add(subject)
            self._context.background.start(attempt())

    def _due(self, sandbox: Sandbox) -> Callable[[Sandbox, SandboxVm], Awaitable[None]] | None:
        """The step that its VM needs. Never during a request, which a move would cut off and the balloon would slow."""
        if not (vm := sandbox.vm) or vm.requests:
            return None
        if not vm.ticket:
            return self._runtime.swap_in if sandbox.state is State.SWAPPED and self._may_return(sandbox, vm) else None
        if self._vms.is_leaving(vm.id):
            return self._evacuate
        if sandbox.state is State.FROZEN:
            return None
        if vm.idle:
            return self._freeze
        return self._reclaim if time.monotonic() - vm.reclaimed >= RECLAIM_EVERY else None

    def _may_return(self, sandbox: Sandbox, vm: SandboxVm) -> bool:
        """It may have work in the background, so it waits for no request. Each swap is stored, so they grow rarer."""
        queue, project = self._context.queue, self._runtime.admission.running[sandbox]
        due = vm.swapped + queue.patience * 2 ** (vm.swaps - 1)
        if vm.idle or time.monotonic() < due or not queue.is_spare(Ticket(project)):
            return False
        # One that was stopped for writing too much would write as much again in each new VM.
        return not (left := self._runtime.allowance(sandbox, vm)) or left.bytes > 0

    async def _relieve(self, _: str) -> None:
        if sandbox := await self._runtime.admission.crowding():
            await self._make_room(sandbox.id)

    @locked
    async def _make_room(self, sandbox: Sandbox) -> None:
        if (vm := sandbox.vm) and vm.ticket and not vm.requests:
            if vm.idle:
                await self._runtime.suspend_or_recover(sandbox, State.EVICTED)
            else:
                await self._runtime.swap_out(sandbox, vm)

    @locked
    async def _do_what_is_due(self, sandbox: Sandbox) -> None:
        if (step := self._due(sandbox)) and sandbox.vm:
            await step(sandbox, sandbox.vm)

    async def _evacuate(self, sandbox: Sandbox, vm: SandboxVm) -> None:
        was_idle = vm.idle
        await self._runtime.suspend_or_recover(sandbox, State.EVICTED)
        elsewhere = any(host.state == "ready" for host in await self._vms.hosts())
        if elsewhere and not was_idle and sandbox.state is State.EVICTED:
            await self._runtime.wake(sandbox)

    async def _freeze(self, sandbox: Sandbox, vm: SandboxVm) -> None:
        with sandbox.entering(State.FROZEN, vm):
            await self._vms.reclaim(vm.id)
            await self._vms.pause(vm.id)

    async def _reclaim(self, _: Sandbox, vm: SandboxVm) -> None:
        vm.reclaimed = time.monotonic()
        await self._vms.reclaim(vm.id)

    @locked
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
