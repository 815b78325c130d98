"""branch, checkpoint and rollback: live VMs as cursors on a tree."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

from treesearch.actions import Action, Edge, Observation
from treesearch.errors import Busy, Conflict, GuestDied, InvalidRequest
from treesearch.lineage.nodes import NewNode
from treesearch.network import Network
from treesearch.records import NodeRecord, SandboxRecord, Size
from treesearch.service.context import Context, Guest
from treesearch.worker import Capture
from vmm.tasks import finish

_REMEMBERED_ACTIONS = 100


@dataclass
class _Live:
    """A running sandbox, and what it has done since the node that it stands on."""

    vm: str
    actions: deque[dict[str, Any]] = field(default_factory=lambda: deque(maxlen=_REMEMBERED_ACTIONS))
    observation: Observation | None = None
    captures: list[Capture] = field(default_factory=list)
    """Stored but not recorded, because a commit failed. The VM stands on them, so its next node takes them over."""

    def as_node(self) -> NewNode:
        sizes, last = [capture.size for capture in self.captures], self.captures[-1]
        size = Size(**{name: sum(getattr(each, name) for each in sizes) for name in Size.model_fields})
        action = {"sequence": list(self.actions)} if len(self.actions) > 1 else next(iter(self.actions), None)
        blobs = [digest for capture in self.captures for digest in capture.blobs]
        return NewNode(last.manifest, blobs, size, last.timings, action, self.observation, Edge())


class Sandboxes:
    """A sandbox is running, with a VM, or paused at its node, without one. Using a paused one resumes it.

    Changes of state take the sandbox's lock and run to their end even if the caller goes away.
    """

    def __init__(self, context: Context) -> None:
        self._context, self._lineage, self._worker = context, context.lineage, context.worker
        self._records = context.lineage.sandboxes
        self._live: dict[str, _Live] = {}
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._opening = 0

    async def start(self) -> None:
        async with self._lineage.writing():
            self._records.recover()

    async def branch(self, node: str, count: int) -> list[SandboxRecord]:
        """All of them, or none."""
        self._context.require_forks(count)
        return await finish(self._branch(node, count))

    @asynccontextmanager
    async def guest(self, sandbox: str) -> AsyncIterator[Guest]:
        """The sandbox's VM. Work in it carries on through a checkpoint, but not through a rollback or a pause."""
        live = await finish(self._resume(sandbox))
        try:
            yield Guest(self._worker, live.vm)
        except GuestDied as error:
            async with self._lock(sandbox):
                if self._live.get(sandbox) is not live:
                    raise Conflict(f"sandbox {sandbox} was rolled back, paused or deleted meanwhile") from error
            raise GuestDied(f"{error}; roll the sandbox back or delete it") from error

    async def run(self, sandbox: str, action: Action) -> Observation:
        async with self.guest(sandbox) as guest:
            observation = await guest.run(action)
        if (live := self._live.get(sandbox)) and live.vm == guest.vm:
            live.actions.append(action.essence())
            live.observation = observation
        return observation

    async def checkpoint(self, sandbox: str) -> NodeRecord:
        async def checkpoint() -> NodeRecord:
            async with self._lock(sandbox):
                live = await self._running(sandbox)
                return await self._record(sandbox, live, budgeted=True)

        return await finish(checkpoint())

    async def rollback(self, sandbox: str, node: str) -> SandboxRecord:
        return await finish(self._rollback(sandbox, node))

    async def pause(self, sandbox: str) -> SandboxRecord:
        """Capture it as a node and end its VM."""

        async def pause() -> SandboxRecord:
            async with self._lock(sandbox):
                if live := self._live.get(sandbox):
                    await self._record(sandbox, live, state="paused")
                    await self._end(sandbox)
                return self._records.get(sandbox)

        return await finish(pause())

    async def resume(self, sandbox: str) -> SandboxRecord:
        await finish(self._resume(sandbox))
        return self._records.get(sandbox)

    async def delete(self, sandbox: str) -> None:
        async def delete() -> None:
            async with self._lock(sandbox):
                async with self._lineage.writing():
                    self._records.delete(self._records.get(sandbox).id)
                await self._end(sandbox)

        await finish(delete())

    async def pause_all(self) -> None:
        await asyncio.gather(*map(self.pause, list(self._live)), return_exceptions=True)

    async def _branch(self, node: str, count: int) -> list[SandboxRecord]:
        with self._context.holding(node) as manifest:
            network = self._lineage.trees.network(self._lineage.nodes.place(node).tree)
            async with self._room(count):
                vms = await asyncio.gather(
                    *(self._worker.open(manifest, network) for _ in range(count)), return_exceptions=True
                )
                opened = [vm for vm in vms if isinstance(vm, str)]
                try:
                    for failure in vms:
                        if isinstance(failure, BaseException):
                            raise failure
                    async with self._lineage.writing():
                        ids = [self._records.add(self._lineage.nodes.place(node)) for _ in opened]
                        records = [self._records.get(sandbox) for sandbox in ids]
                        self._live |= dict(zip(ids, map(_Live, opened), strict=True))
                except BaseException:
                    self._live = {sandbox: live for sandbox, live in self._live.items() if live.vm not in opened}
                    await asyncio.gather(*map(self._worker.close, opened))
                    raise
        return records

    async def _rollback(self, sandbox: str, node: str) -> SandboxRecord:
        async with self._lock(sandbox):
            if self._lineage.nodes.place(node).tree != self._records.get(sandbox).tree:
                raise InvalidRequest(f"node {node} is in another tree than sandbox {sandbox}; branch it instead")
            with self._context.holding(node) as manifest:
                await self._worker.require(list(self._lineage.blobs.of([node])))
                old = self._live.get(sandbox)
                async with self._room(0 if old else 1):
                    vm = await self._worker.open(manifest, self._network(sandbox), beside=old.vm if old else None)
                    await self._stand(sandbox, vm, node=node, recovered=False)
        return self._records.get(sandbox)

    async def _resume(self, sandbox: str) -> _Live:
        async with self._lock(sandbox):
            return await self._running(sandbox)

    async def _running(self, sandbox: str) -> _Live:
        if sandbox not in self._live:
            manifest = self._lineage.nodes.manifest(self._records.get(sandbox).node)
            async with self._room(1):
                await self._stand(sandbox, await self._worker.open(manifest, self._network(sandbox)))
        return self._live[sandbox]

    async def _stand(self, sandbox: str, vm: str, **changes: object) -> None:
        """Make `vm` the sandbox's. The old one ends only when nothing more can fail."""
        try:
            await self._worker.call(vm, "health")
            async with self._lineage.writing():
                self._records.update(sandbox, state="running", **changes)
        except BaseException:
            await self._worker.close(vm)
            raise
        await self._end(sandbox, successor=_Live(vm))

    async def _record(self, sandbox: str, live: _Live, budgeted: bool = False, **changes: object) -> NodeRecord:
        parent = self._lineage.nodes.place(self._records.get(sandbox).node)
        with self._context.budgeting(parent) if budgeted else nullcontext():
            live.captures.append(await self._worker.capture(live.vm))
        async with self._lineage.writing():
            node = self._lineage.nodes.add(parent.tree, parent, live.as_node())
            self._records.update(sandbox, node=node, recovered=False, **changes)
        live.actions.clear()
        live.observation = None
        while live.captures:
            await self._worker.release(live.captures.pop().lease)
        return self._lineage.nodes.get(node)

    async def _end(self, sandbox: str, successor: _Live | None = None) -> None:
        live = self._live.pop(sandbox, None)
        if successor:
            self._live[sandbox] = successor
        if live:
            await self._worker.close(live.vm)
            for capture in live.captures:
                await self._worker.release(capture.lease)

    @asynccontextmanager
    async def _room(self, count: int) -> AsyncIterator[None]:
        """Other work frees its VMs by itself, so it is worth waiting for. Sandboxes do not."""
        if len(self._live) + self._opening + count > (most := self._context.settings.max_vms) and count:
            raise Busy(f"sandboxes would hold more than {most} VMs; pause or delete some, or raise max_vms")
        self._opening += count
        try:
            yield
        finally:
            self._opening -= count

    def _network(self, sandbox: str) -> Network | None:
        return self._lineage.trees.network(self._records.get(sandbox).tree)

    def _lock(self, sandbox: str) -> asyncio.Lock:
        return self._locks.setdefault(sandbox, asyncio.Lock())
