"""The VMs that sandboxes hold, and the steps that every verb on a sandbox is made of."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, nullcontext, suppress
from dataclasses import replace
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from storage.concurrency import uncancellable
from treesearch.context import Context
from treesearch.errors import Busy, GuestDied, InvalidRequest, TreesearchError
from treesearch.lineage.sandboxes import SandboxRow, SandboxSpec, after
from treesearch.models.network import Network
from treesearch.replication.barrier import UploadBarrier
from treesearch.sandboxes.state import Defaults, RunningSandbox

T = TypeVar("T")

_PATIENCE = 300
"""Seconds for a new VM's first answer, which may have to wait for its boot."""


class SandboxRuntime:
    """A sandbox is running, with a VM, or paused at its node, without one.

    Whoever calls a method that names a sandbox holds its `lock`, and is not cancelled meanwhile.
    """

    def __init__(self, context: Context, barrier: UploadBarrier) -> None:
        self._barrier = barrier
        self._context, self._lineage, self._worker = context, context.lineage, context.worker
        self._records = context.lineage.sandboxes
        self.live: dict[str, RunningSandbox] = {}
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._opening = 0
        self._making_room = asyncio.Lock()

    def lock(self, sandbox: str) -> asyncio.Lock:
        return self._locks.setdefault(sandbox, asyncio.Lock())

    async def locked(self, sandbox: str, work: Callable[[SandboxRow], Awaitable[T]]) -> T:
        """Do `work` under the sandbox's lock, and to its end even if the caller goes away."""

        async def locked() -> T:
            async with self.lock(sandbox):
                return await work(self._records.entry(sandbox))

        return await uncancellable(locked())

    def network(self, tree: str, of: SandboxRow | SandboxSpec) -> Network | None:
        return self._lineage.trees.network(tree) if of.network is None else of.network or None

    async def spawn(self, sandbox: str, node: str, plan: SandboxSpec) -> None:
        with self._context.holding(node) as manifest:
            await self._barrier.wait(node)
            place = self._lineage.nodes.header(node)
            async with self._room(1):
                vm = await self._worker.vms.open(manifest, self.network(place.tree, plan))
                try:
                    if plan.options.env:
                        await self._worker.vms.call(vm, "configure", env=plan.options.env)
                    async with self._lineage.writing():
                        self._records.add(sandbox, place, plan)
                except BaseException:
                    await self._worker.vms.close(vm)
                    raise
                self.live[sandbox] = RunningSandbox(vm, plan.options.idle_after)

    async def running(self, sandbox: str, may_reboot: bool = True) -> RunningSandbox:
        if sandbox not in self.live:
            entry = self._records.entry(sandbox)
            await self.move(entry, entry.node)
            if entry.reboot and may_reboot:
                await self.reboot(sandbox)
        live = self.live[sandbox]
        if live.frozen:
            await self._worker.vms.resume(live.vm)
        live.frozen, live.used = False, time.monotonic()
        return live

    async def freeze(self, sandbox: str) -> None:
        if (live := self.live.get(sandbox)) and live.idle and not live.frozen:
            await self._worker.vms.reclaim(live.vm)
            await self._worker.vms.pause(live.vm)
            live.frozen = True

    async def reclaim(self, sandbox: str) -> None:
        if (live := self.live.get(sandbox)) and live.due_for_reclaim:
            live.reclaimed = time.monotonic()
            await self._worker.vms.reclaim(live.vm)

    async def relieve(self) -> None:
        """Evict one sandbox from a host that is short of room, if there is such a host."""
        if crowded := set(await self._worker.vms.crowded([live.vm for live in self.live.values() if live.idle])):
            async with self._making_room:  # Or whoever needs room meanwhile would find none idle, and be refused.
                await self._evict({sandbox: live for sandbox, live in self.live.items() if live.vm in crowded})

    async def _evict(self, among: dict[str, RunningSandbox]) -> bool:
        """Take the VM of the sandbox that has been idle longest, if any is. It takes that sandbox's lock itself."""
        # Only one that no one is waiting for, since whoever is may be waiting for room too.
        idle = [sandbox for sandbox, live in among.items() if live.idle and sandbox not in self._locks]
        if idle:
            async with self.lock(sandbox := min(idle, key=lambda sandbox: self.live[sandbox].used)):
                await self.retire(sandbox, dormant=True)
        return bool(idle)

    async def move(self, entry: SandboxRow, node: str, **changes: object) -> None:
        """Give the sandbox a new VM, at `node`."""
        old = self.live.get(entry.id)
        with self._context.holding(node) as manifest:
            await self._barrier.wait(node)
            async with self._room(0 if old else 1):
                vm = await self._worker.vms.open(
                    manifest, self.network(entry.tree, entry), beside=old.vm if old else None
                )
                await self._stand(entry, vm, {"env": entry.options.env}, node=node, **changes)

    async def reboot(self, sandbox: str, **hardware: int) -> None:
        """Start it afresh on its own disk. If that fails, it is dormant as it was."""
        live = await self.running(sandbox, may_reboot=False)
        defaults = Defaults.of(await self._worker.vms.call(live.vm, "configure")).model_dump()
        await self._worker.vms.call(live.vm, "run", argv=["sync"], user="root")
        await self.suspend(sandbox, dormant=True)
        entry = self._records.entry(sandbox)
        manifest = self._lineage.nodes.manifest(entry.node)
        machine_config = replace(manifest.machine_config, **hardware)
        async with self._room(1):
            vm = await self._worker.vms.boot(machine_config, manifest.disk, self.network(entry.tree, entry))
            await self._stand(entry, vm, defaults, reboot=False)
        await self.record(sandbox, transient=True)

    async def record(self, sandbox: str, transient: bool) -> str:
        """Capture it as a child of its node, and let it run on."""
        live = await self.running(sandbox)
        with self._context.budgeting(self._lineage.nodes.header(self._records.entry(sandbox).node)):
            live.history.seal()  # First, since an action that ends during the capture may not be in it.
            live.captures.append(await self._worker.vms.capture(live.vm))
        await self._barrier.wait(node := await self._commit(sandbox, live, transient))
        return node

    async def present(self, entry: SandboxRow) -> str:
        """A node that is the sandbox as it is now."""
        return await self.record(entry.id, transient=True) if entry.id in self.live else entry.node

    async def suspend(self, sandbox: str, **changes: object) -> None:
        """Leave it at a node that holds all it has done, without a VM. No budget stands in the way of that."""
        if not (live := self.live.get(sandbox)):
            async with self._lineage.writing():
                return self._records.update(sandbox, state="paused", **changes)
        try:
            # Were it to run on, it could tell a caller of work that the node does not hold.
            live.captures.append(await self._worker.vms.capture(live.vm, resume=False))
            live.history.seal()
            node = await self._commit(sandbox, live, transient=True, state="paused", **changes)
        except BaseException:
            with suppress(GuestDied):
                await self._worker.vms.resume(live.vm)
            live.frozen = False
            raise
        await self.end(sandbox)
        await self._barrier.wait(node)

    async def retire(self, sandbox: str, **changes: object) -> None:
        """Like `suspend`, for when no caller is there to hear that the guest, or its disk, has died."""
        try:
            await self.suspend(sandbox, **changes)
        except TreesearchError as error:
            live = self.live.get(sandbox)
            if not isinstance(error, GuestDied) and (not live or await self._worker.vms.is_sound(live.vm)):
                raise
            await self.end(sandbox)
            expires = after(self._records.entry(sandbox).options.retention)
            await self.suspend(sandbox, dormant=False, recovered=True, expires=expires)

    async def delete(self, sandbox: str) -> None:
        async with self._lineage.writing():
            self._records.delete(sandbox)
        await self.end(sandbox)

    async def end(self, sandbox: str, successor: RunningSandbox | None = None) -> None:
        live = self.live.pop(sandbox, None)
        if successor:
            self.live[sandbox] = successor
        if live:
            await self._worker.vms.close(live.vm)
            for capture in live.captures:
                await self._worker.blobs.release(capture.pin)

    async def _commit(self, sandbox: str, live: RunningSandbox, transient: bool, **changes: object) -> str:
        async with self._lineage.writing():
            parent = self._lineage.nodes.header(self._records.entry(sandbox).node)
            node = self._lineage.nodes.add(parent.tree, parent, live.as_node())
            self._records.update(sandbox, node=node, recovered=False, **changes)
            if transient:
                self._records.transients.add(node, parent.tree, sandbox)
        live.history.forget_sealed()
        while live.captures:
            await self._worker.blobs.release(live.captures.pop().pin)
        return node

    async def _stand(self, entry: SandboxRow, vm: str, defaults: dict[str, Any], **changes: object) -> None:
        """Make `vm` the sandbox's. The old one ends only when nothing more can fail."""
        try:
            # The first release's envd refuses even to change nothing, once the default user is gone.
            with nullcontext() if any(defaults.values()) else suppress(InvalidRequest):
                await self._worker.vms.call(vm, "configure", _PATIENCE, **defaults)
            if entry.paused_by_user:
                changes |= {"expires": after(entry.options.timeout), "since": time.time()}
            async with self._lineage.writing():
                self._records.update(entry.id, state="running", dormant=False, **changes)
        except BaseException:
            await self._worker.vms.close(vm)
            raise
        await self.end(entry.id, successor=RunningSandbox(vm, entry.options.idle_after))

    @asynccontextmanager
    async def _room(self, count: int) -> AsyncIterator[None]:
        """Other work frees its VMs by itself, so it is worth waiting for. Sandboxes do not."""
        async with self._making_room if count else nullcontext():
            while count and len(self.live) + self._opening + count > (most := self._worker.vms.max_vms):
                if not await self._evict(self.live):
                    raise Busy(f"sandboxes would hold more than {most} VMs; pause or delete some, or raise max_vms")
            self._opening += count
        try:
            yield
        finally:
            self._opening -= count
