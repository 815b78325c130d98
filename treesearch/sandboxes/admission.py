"""How many sandboxes may run, and which gives up its VM for work that waits."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from treesearch.context import Context
from treesearch.errors import Busy
from treesearch.sandboxes.state import Sandbox, SandboxVm, State
from treesearch.vm_queue import Ticket

_QUIET_SECONDS = 1
"""Before that, its next request is likely to be on its way."""


class SandboxAdmission:
    """Other work frees its VMs by itself, so it is queued. Sandboxes do not, so one too many is refused."""

    def __init__(self, context: Context) -> None:
        self._vms, self._queue = context.worker.vms, context.queue
        self.running: dict[Sandbox, str | None] = {}
        """With their projects, those that have a `vm` or are opening one."""

    @contextmanager
    def admitting(self, sandbox: Sandbox, project: str | None) -> Iterator[None]:
        """For a block that gives it a VM. One that the server evicted is never refused: its owner takes it to run."""
        if sandbox.state in (State.STARTING, State.PAUSED):
            active = [its for each, its in self.running.items() if not (each.vm and each.vm.idle)]
            if len(active) >= (most := self._vms.max_vms):
                raise Busy(f"sandboxes would hold more than {most} VMs; pause or delete some, or raise max_vms")
            if active.count(project) >= (quota := self._queue.quota(project)):
                held = f"the sandboxes of project {project!r} would hold more than {quota} VMs"
                raise Busy(f"{held}; pause or delete some, or have its max_vms raised")
        self.running[sandbox] = project
        try:
            yield
        finally:
            self.release(sandbox)

    def release(self, sandbox: Sandbox) -> None:
        """Stop counting it, unless it has a `vm`."""
        if not sandbox.vm:
            self.running.pop(sandbox, None)

    def vms(self) -> list[SandboxVm]:
        """Those that are not swapped out."""
        return [each.vm for each in self.running if each.vm and each.vm.ticket]

    def unlocked(self) -> list[Sandbox]:
        return [each for each in self.running if not each.lock.locked()]

    async def crowding(self) -> Sandbox | None:
        """The one that has been idle longest on a host that is short of VMs or of memory."""
        crowded = set(await self._vms.crowded([vm.id for vm in self.vms() if vm.idle]))
        return next((each for each, vm, _ in _waiting(self.unlocked()) if vm.idle and vm.id in crowded), None)

    def in_the_way(self, among: Iterable[Sandbox]) -> Sandbox | None:
        """One that is to give up its VM now. The work that needs it goes to the head of the queue."""
        now, patience = time.monotonic(), self._queue.patience
        if not (self._queue.waiting and (candidates := _waiting(among))):
            return None
        leaving = {ticket for ticket in self._queue.held if now - ticket.asked_back < patience}
        for waiter, rivals, lacking in self._queue.blocked():
            overdue, lacking = now - waiter.since >= patience, lacking - len(leaving & rivals)
            work = Counter[tuple[str | None, ...]]()
            for each in (each for each in rivals if not each.for_sandbox):
                work.update(dict.fromkeys([(), (each.project,), (each.project, each.tree)], each.count))
            for sandbox, vm, ticket in candidates:
                had_its_turn = now - vm.used >= _QUIET_SECONDS or (overdue and now - ticket.since >= patience)
                coming = 0 if vm.idle else _to_wait_for(waiter, ticket, work) if overdue else work[()]
                if ticket in rivals and ticket not in leaving and (vm.idle or had_its_turn) and lacking > coming:
                    ticket.asked_back = now
                    self._queue.promote(waiter)
                    return sandbox
        return None


def _waiting(among: Iterable[Sandbox]) -> list[tuple[Sandbox, SandboxVm, Ticket]]:
    """Those that hold a slot and serve no request, in the order to take it. Any that failed to leave come last."""
    found = [(each, vm, vm.ticket) for each in among if (vm := each.vm) and vm.ticket and not vm.requests]
    return sorted(found, key=lambda each: (each[2].asked_back, not each[1].idle, each[1].used))


def _to_wait_for(waiter: Ticket, sandbox: Ticket, work: Counter[tuple[str | None, ...]]) -> int:
    """A project or a tree that has work running waits for that, so that its backlog displaces nobody else's sandbox."""
    if waiter.project != sandbox.project:
        return work[waiter.project,]
    return work[waiter.project, waiter.tree] if waiter.tree != sandbox.tree else 0
