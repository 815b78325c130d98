"""The steps that move a sandbox between states, of which every verb is made."""

import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

from storage.concurrency import uncancellable
from treesearch.context import Context
from treesearch.errors import GuestDied, InvalidRequest, NotFound, TreesearchError
from treesearch.guest.client import GuestClient, GuestDefaults
from treesearch.lineage.sandboxes import SandboxRow, SandboxSpec, deadline
from treesearch.models.network import Network
from treesearch.replication.barrier import UploadBarrier
from treesearch.sandboxes.admission import SandboxAdmission
from treesearch.sandboxes.shielding import cancellable, shielded
from treesearch.sandboxes.state import Sandbox, SandboxVm, State
from treesearch.vm_queue import Ticket
from treesearch.worker import Allowance

P = ParamSpec("P")
T = TypeVar("T")

_FIRST_REPLY_SECONDS = 300
"""A new VM's first answer may have to wait for its boot."""


class SandboxRuntime:
    """Whoever passes a `Sandbox` to a method holds its lock, and is `shielded`. `@locked` sees to both."""

    def __init__(self, context: Context, barrier: UploadBarrier) -> None:
        self._context, self._lineage, self._vms, self._barrier = context, context.lineage, context.worker.vms, barrier
        self._table = context.lineage.sandboxes
        self._sandboxes: dict[str, Sandbox] = {}
        self._queue, self.admission = context.queue, SandboxAdmission(context)

    def get(self, id: str) -> Sandbox:
        """No VM survives the server, so a sandbox that it meets for the first time has none."""
        if id not in self._sandboxes:
            state = State.PAUSED if self._table.get(id).paused_by_user else State.EVICTED
            self._sandboxes[id] = Sandbox(id, state, self._table)
        return self._sandboxes[id]

    def vm_of(self, id: str) -> SandboxVm | None:
        return self._sandboxes[id].vm if id in self._sandboxes else None

    async def start(self, id: str, node: str, spec: SandboxSpec, reboot: bool = False, **hardware: int) -> SandboxRow:
        """A new sandbox at `node`. If this fails or is cancelled, there is none."""

        async def start() -> None:
            async with self._opening(sandbox, node, spec) as guest:
                if spec.options.env:
                    await guest.configure(spec.options.env)
                async with self._lineage.writing():
                    self._table.add(id, self._lineage.nodes.header(node), spec)
            if reboot:
                await self.reboot(sandbox, **hardware)

        self._context.bytes.require_quota(spec.project)  # Nothing refuses a pause, so each could store its memory.
        sandbox = self._sandboxes[id] = Sandbox(id, State.STARTING, self._table)
        async with sandbox.lock:
            try:
                await shielded(start())
            except BaseException:
                await uncancellable(self.delete(sandbox))
                raise
            return sandbox.row

    async def wake(self, sandbox: Sandbox, may_reboot: bool = True) -> SandboxVm:
        """Have it running, whatever its state."""
        if not sandbox.vm:
            await self.restore(sandbox, (row := sandbox.row).node)
            if row.reboot and may_reboot:
                await self.reboot(sandbox)
        elif not sandbox.vm.idle and self.admission.in_the_way([sandbox]):
            with suppress(TreesearchError):  # One whose requests follow each other closely is never seen to wait.
                await self.swap_out(sandbox, sandbox.vm)
        vm = sandbox.vm
        assert vm
        await self.let_run(sandbox, vm)
        vm.used, vm.swaps = time.monotonic(), 0
        return vm

    async def let_run(self, sandbox: Sandbox, vm: SandboxVm) -> None:
        """Undo a swap or a freeze. Unlike `wake`, this does not count as use."""
        if sandbox.state is State.SWAPPED:
            await self.swap_in(sandbox, vm)
        if sandbox.state is State.FROZEN:
            with sandbox.entering(State.RUNNING, vm):
                await self._vms.resume(vm.id)
        await self._limit_bytes(sandbox, vm)

    async def swap_out(self, sandbox: Sandbox, vm: SandboxVm) -> None:
        """Give its slot up. Its owner sees no change, even in the next node's parent and actions."""
        await self._stow(sandbox, vm)
        await self._end_guest(vm)

    async def swap_in(self, sandbox: Sandbox, vm: SandboxVm) -> None:
        manifest, network = vm.captures[-1].manifest, self._network((row := sandbox.row).tree, row)
        with sandbox.entering(State.RUNNING, vm):
            ticket = self._context.ticket(row.tree, for_sandbox=True)
            vm.guest, vm.ticket = await self._open(sandbox, ticket, lambda: self._vms.open(manifest, network))
        await self._limit_bytes(sandbox, vm)

    async def restore(self, sandbox: Sandbox, node: str, **changes: object) -> None:
        """Give it a new VM, at `node`."""
        row = sandbox.row
        async with self._opening(sandbox, node, row) as guest:
            defaults = GuestDefaults(env=row.options.env, cwd=None, user=None)
            await self._take_over(sandbox, guest, defaults, node=node, **changes)

    async def reboot(self, sandbox: Sandbox, **hardware: int) -> None:
        """Start it afresh on its own disk. If the boot fails, it is left evicted, with all that it had."""
        self._context.require_features(sandbox.row.tree, ["reboot"])
        old = await self.wake(sandbox, may_reboot=False)
        defaults = await old.guest.configure()
        if (await old.guest.processes.run(["sync"], user="root")).timed_out:
            raise GuestDied("the guest did not flush its files in time, so a reboot would lose some")
        await self.suspend(sandbox, State.EVICTED)
        manifest = self._lineage.nodes.manifest((row := sandbox.row).node)
        machine_config = replace(manifest.machine_config, **hardware)
        boot = partial(self._vms.boot, manifest, machine_config, self._network(row.tree, row))
        async with self._adopting(sandbox, row.tree, boot, row.options.idle_after) as guest:
            await self._take_over(sandbox, guest, defaults, reboot=False)
        await self.checkpoint(sandbox, ephemeral=True)

    async def checkpoint(self, sandbox: Sandbox, ephemeral: bool) -> str:
        """Capture it as a child of its node, and let it run on."""
        vm = await self.wake(sandbox)
        with self._context.reserve_child(self._lineage.nodes.header(sandbox.row.node)):
            vm.history.seal()  # First, since an action that ends during the capture may not be in it.
            vm.captures.append(await self._vms.capture(vm.id, scope=sandbox.row.tree))
        await self._barrier.wait(node := await self._commit(sandbox, vm, ephemeral))
        return node

    async def as_node(self, sandbox: Sandbox) -> str:
        """A node that is the sandbox as it is now."""
        return await self.checkpoint(sandbox, ephemeral=True) if sandbox.vm else sandbox.row.node

    async def suspend(self, sandbox: Sandbox, state: State, **changes: object) -> None:
        """Leave it paused or evicted, at a node that holds all it has done. No budget stands in the way of that."""
        if not (vm := sandbox.vm):
            with sandbox.entering(state):
                return await self.update(sandbox, **state.columns, **changes)
        async with self._stopping(sandbox, vm):
            with sandbox.entering(state):
                vm.history.seal()
                node = await self._commit(sandbox, vm, ephemeral=True, **state.columns, **changes)
        self.admission.release(sandbox)
        await self._close(vm)
        await self._barrier.wait(node)

    async def suspend_or_recover(self, sandbox: Sandbox, state: State, **changes: object) -> None:
        """For when no caller can hear that the guest, or its disk, has died. It then pauses at its last node."""
        try:
            await self.suspend(sandbox, state, **changes)
        except TreesearchError as error:
            if not (vm := sandbox.vm) or not await self._is_lost(sandbox, vm, error):
                raise
            expires = deadline(sandbox.row.options.retention)
            with sandbox.entering(State.PAUSED):
                await self._close(vm)  # First, since on a full disk that makes room for the row.
                await self.update(sandbox, **State.PAUSED.columns, recovered=True, expires=expires)
            self.admission.release(sandbox)

    async def delete(self, sandbox: Sandbox) -> None:
        vm = sandbox.vm
        with sandbox.entering(State.DELETED):
            if sandbox.state is not State.STARTING:
                async with self._lineage.deleting():
                    self._table.delete(sandbox.id)
        del self._sandboxes[sandbox.id]
        self.admission.release(sandbox)
        if vm:
            await self._close(vm)

    async def update(self, sandbox: Sandbox, **changes: object) -> None:
        async with self._lineage.writing():
            self._table.update(sandbox.id, **changes)

    def allowance(self, sandbox: Sandbox, vm: SandboxVm) -> Allowance | None:
        uncounted = sum(capture.size.stored for capture in vm.captures)
        return self._context.bytes.of_tree(sandbox.row.tree, uncounted)

    async def _limit_bytes(self, sandbox: Sandbox, vm: SandboxVm) -> None:
        await self._vms.allow(vm.id, self.allowance(sandbox, vm))

    async def _take_over(self, sandbox: Sandbox, new: GuestClient, defaults: GuestDefaults, **changes: object) -> None:
        """Make a new VM ready for a sandbox that has run before, and record that it runs."""
        # The first release's envd refuses even to change nothing, once the default user is gone.
        with nullcontext() if defaults.env or defaults.cwd or defaults.user else suppress(InvalidRequest):
            await new.configure(defaults.env, defaults.cwd, defaults.user, _FIRST_REPLY_SECONDS)
        if sandbox.state is State.PAUSED:
            changes |= {"expires": deadline(sandbox.row.options.timeout), "since": time.time()}
        await self.update(sandbox, **State.RUNNING.columns, **changes)

    @asynccontextmanager
    async def _opening(self, sandbox: Sandbox, node: str, spec: SandboxRow | SandboxSpec) -> AsyncIterator[GuestClient]:
        """A VM at `node`, which becomes the sandbox's if the block succeeds."""
        with self._context.protect(node) as manifest:
            with cancellable():
                await self._barrier.wait(node)
            tree = self._lineage.nodes.header(node).tree
            fork = partial(self._vms.open, manifest, self._network(tree, spec), sandbox.vm.id if sandbox.vm else None)
            async with self._adopting(sandbox, tree, fork, spec.options.idle_after) as guest:
                yield guest

    @asynccontextmanager
    async def _adopting(
        self, sandbox: Sandbox, tree: str, open: Callable[[], Awaitable[str]], idle_after: float | None
    ) -> AsyncIterator[GuestClient]:
        """If the block succeeds the sandbox runs in a new VM, and only then is its old one given up."""
        old, ticket = sandbox.vm, self._context.ticket(tree, for_sandbox=True)
        with self.admission.admitting(sandbox, ticket.project):
            guest, ticket = await self._open(sandbox, ticket, open)
            new = SandboxVm(guest, idle_after, ticket)
            try:
                await self._vms.allow(new.id, self._context.bytes.of_tree(tree))
                with sandbox.entering(State.RUNNING, new):
                    yield guest
            except BaseException:
                await self._close(new)
                raise
        new.used = time.monotonic()
        if old:
            await self._close(old)

    async def _open(
        self, sandbox: Sandbox, ticket: Ticket, open: Callable[[], Awaitable[str]]
    ) -> tuple[GuestClient, Ticket]:
        """A guest and its slot. With no second slot free, a sandbox is swapped out and passes its own slot on."""
        if not (old := sandbox.vm) or not old.ticket:
            with cancellable():
                await self._queue.take(ticket)
        elif not self._queue.take_if_free(ticket):
            await self._stow(sandbox, old)
            await self._vms.close(old.id)
            ticket, old.ticket = old.ticket, None
        try:
            with cancellable():
                return GuestClient(self._vms, await open()), ticket
        except BaseException:
            self._queue.release(ticket)
            raise

    @asynccontextmanager
    async def _stopping(self, sandbox: Sandbox, vm: SandboxVm) -> AsyncIterator[None]:
        """In the block, its last capture holds all that it has done. If the block fails, it goes on as before."""
        if sandbox.state is State.SWAPPED:
            yield
            return
        try:
            # Were it to run on, it could tell a caller of work that the capture does not hold.
            vm.captures.append(await self._vms.capture(vm.id, resume=False, scope=sandbox.row.tree))
            yield
        except BaseException:
            with sandbox.entering(State.RUNNING, vm), suppress(GuestDied):
                await self._vms.resume(vm.id)
            raise

    async def _stow(self, sandbox: Sandbox, vm: SandboxVm) -> None:
        """Make it safe to end its guest. A dead one has nothing to keep, and its owner hears so at the next request."""
        try:
            with sandbox.entering(State.SWAPPED, vm):
                async with self._stopping(sandbox, vm):
                    vm.swapped, vm.swaps = time.monotonic(), vm.swaps + 1
        except TreesearchError as error:
            if not await self._is_lost(sandbox, vm, error):
                raise

    async def _is_lost(self, sandbox: Sandbox, vm: SandboxVm, error: TreesearchError) -> bool:
        if sandbox.state is State.SWAPPED:
            return False
        return isinstance(error, GuestDied) or not await self._vms.is_sound(vm.id)

    async def _commit(self, sandbox: Sandbox, vm: SandboxVm, ephemeral: bool, **changes: object) -> str:
        async with self._lineage.writing():
            parent = self._lineage.nodes.header(sandbox.row.node)
            node = self._lineage.nodes.add(parent.tree, parent, vm.as_node())
            self._table.update(sandbox.id, node=node, recovered=False, **changes)
            self._table.commands.add(sandbox.id, node, vm.history.keyed.sealed())
            if ephemeral:
                self._table.ephemeral.add(node, parent.tree, sandbox.id)
        vm.history.forget_sealed()
        await self._release_captures(vm)
        return node

    async def _close(self, vm: SandboxVm) -> None:
        await self._end_guest(vm)
        await self._release_captures(vm, abandon=True)  # No node has them, so no prune would free them.

    async def _end_guest(self, vm: SandboxVm) -> None:
        try:
            await self._vms.close(vm.id)
        finally:
            if vm.ticket:
                self._queue.release(vm.ticket)
            vm.ticket = None

    async def _release_captures(self, vm: SandboxVm, abandon: bool = False) -> None:
        captures, vm.captures = vm.captures, []
        for capture in captures:
            await self._context.worker.blobs.release(capture.pin, abandon)

    def _network(self, tree: str, of: SandboxRow | SandboxSpec) -> Network | None:
        return self._lineage.trees.network(tree) if of.network is None else of.network or None


class _HasRuntime(Protocol):
    _runtime: SandboxRuntime


Owner = TypeVar("Owner", bound=_HasRuntime)


def locked(
    method: Callable[Concatenate[Owner, Sandbox, P], Awaitable[T]],
) -> Callable[Concatenate[Owner, str, P], Coroutine[Any, Any, T]]:
    """Callers give an id. The method gets the `Sandbox`, locked. It can be cancelled only where it waits for a VM."""

    async def under_lock(self: Owner, id: str, /, *arguments: P.args, **options: P.kwargs) -> T:
        async with (sandbox := self._runtime.get(id)).lock:
            if sandbox.state is State.DELETED:
                raise NotFound(f"there is no sandbox {id!r}")
            return await shielded(method(self, sandbox, *arguments, **options))

    return under_lock
