"""The VMs that sandboxes hold, and the steps that every verb on a sandbox is made of."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

from treesearch.actions import Edge, Observation
from treesearch.errors import Busy
from treesearch.lineage.nodes import NewNode
from treesearch.lineage.sandboxes import Entry, Plan, after
from treesearch.network import Network
from treesearch.records import Size
from treesearch.service.context import Context
from treesearch.worker import Capture

_REMEMBERED_ACTIONS = 100


@dataclass
class Live:
    """A running sandbox, and what it has done since the node that it stands on."""

    vm: str
    idle_after: float | None
    actions: deque[dict[str, Any]] = field(default_factory=lambda: deque(maxlen=_REMEMBERED_ACTIONS))
    observation: Observation | None = None
    captures: list[Capture] = field(default_factory=list)
    """Stored but not recorded, because a commit failed. The VM stands on them, so its next node takes them over."""
    users: int = 0
    used: float = field(default_factory=time.monotonic)
    frozen: bool = False

    @property
    def idle(self) -> bool:
        return self.idle_after is not None and not self.users and time.monotonic() - self.used >= self.idle_after

    def as_node(self) -> NewNode:
        sizes, last = [capture.size for capture in self.captures], self.captures[-1]
        size = Size(**{name: sum(getattr(each, name) for each in sizes) for name in Size.model_fields})
        action = {"sequence": list(self.actions)} if len(self.actions) > 1 else next(iter(self.actions), None)
        blobs = [digest for capture in self.captures for digest in capture.blobs]
        return NewNode(last.manifest, blobs, size, last.timings, action, self.observation, Edge())


class Vms:
    """A sandbox is running, with a VM, or paused at its node, without one.

    Whoever calls a method that names a sandbox holds its `lock`, and is not cancelled meanwhile.
    """

    def __init__(self, context: Context) -> None:
        self._context, self._lineage, self._worker = context, context.lineage, context.worker
        self._records = context.lineage.sandboxes
        self.live: dict[str, Live] = {}
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._opening = 0

    def lock(self, sandbox: str) -> asyncio.Lock:
        return self._locks.setdefault(sandbox, asyncio.Lock())

    def network(self, tree: str, of: Entry | Plan) -> Network | None:
        return self._lineage.trees.network(tree) if of.network is None else of.network or None

    async def spawn(self, sandbox: str, node: str, plan: Plan) -> None:
        with self._context.holding(node) as manifest:
            place = self._lineage.nodes.place(node)
            async with self._room(1):
                vm = await self._worker.open(manifest, self.network(place.tree, plan))
                try:
                    if plan.options.env:
                        await self._worker.call(vm, "configure", env=plan.options.env)
                    async with self._lineage.writing():
                        self._records.add(sandbox, place, plan)
                except BaseException:
                    await self._worker.close(vm)
                    raise
                self.live[sandbox] = Live(vm, plan.options.idle_after)

    async def running(self, sandbox: str) -> Live:
        if sandbox not in self.live:
            entry = self._records.entry(sandbox)
            await self.move(entry, entry.node)
            if entry.reboot:
                await self.reboot(sandbox)
        live = self.live[sandbox]
        live.used = time.monotonic()
        return live

    async def move(self, entry: Entry, node: str, **changes: object) -> None:
        """Give the sandbox a new VM, at `node`."""
        old = self.live.get(entry.id)
        with self._context.holding(node) as manifest:
            async with self._room(0 if old else 1):
                vm = await self._worker.open(manifest, self.network(entry.tree, entry), beside=old.vm if old else None)
                await self._stand(entry, vm, {"env": entry.options.env}, node=node, **changes)

    async def reboot(self, sandbox: str) -> None:
        """Start a running sandbox afresh on its own disk."""
        live = self.live[sandbox]
        defaults = await self._worker.call(live.vm, "configure")
        await self._worker.call(live.vm, "run", argv=["sync"], user="root")
        await self.suspend(sandbox, dormant=True, reboot=True)
        entry = self._records.entry(sandbox)
        manifest = self._lineage.nodes.manifest(entry.node)
        async with self._room(1):
            vm = await self._worker.boot(manifest.shape, manifest.disk, self.network(entry.tree, entry))
            await self._stand(entry, vm, defaults, reboot=False)

    async def record(self, sandbox: str, live: Live, transient: bool, **changes: object) -> str:
        """Capture it as a child of its node. No budget stands in the way of a pause."""
        parent = self._lineage.nodes.place(self._records.entry(sandbox).node)
        with nullcontext() if changes.get("state") == "paused" else self._context.budgeting(parent):
            live.captures.append(await self._worker.capture(live.vm))
        async with self._lineage.writing():
            node = self._lineage.nodes.add(parent.tree, parent, live.as_node())
            self._records.update(sandbox, node=node, recovered=False, **changes)
        live.actions.clear()
        live.observation = None
        while live.captures:
            await self._worker.release(live.captures.pop().lease)
        return node

    async def suspend(self, sandbox: str, **changes: object) -> None:
        """Leave it at a node that holds all it has done, without a VM."""
        if live := self.live.get(sandbox):
            await self.record(sandbox, live, transient=True, state="paused", **changes)
            await self.end(sandbox)
        else:
            async with self._lineage.writing():
                self._records.update(sandbox, state="paused", **changes)

    async def end(self, sandbox: str, successor: Live | None = None) -> None:
        live = self.live.pop(sandbox, None)
        if successor:
            self.live[sandbox] = successor
        if live:
            await self._worker.close(live.vm)
            for capture in live.captures:
                await self._worker.release(capture.lease)

    async def _stand(self, entry: Entry, vm: str, defaults: dict[str, Any], **changes: object) -> None:
        """Make `vm` the sandbox's. The old one ends only when nothing more can fail."""
        try:
            await self._worker.call(vm, "configure", **defaults)
            if entry.resting:
                changes |= {"expires": after(entry.options.timeout), "since": time.time()}
            async with self._lineage.writing():
                self._records.update(entry.id, state="running", dormant=False, **changes)
        except BaseException:
            await self._worker.close(vm)
            raise
        await self.end(entry.id, successor=Live(vm, entry.options.idle_after))

    @asynccontextmanager
    async def _room(self, count: int) -> AsyncIterator[None]:
        """Other work frees its VMs by itself, so it is worth waiting for. Sandboxes do not."""
        if count and len(self.live) + self._opening + count > (most := self._context.settings.max_vms):
            raise Busy(f"sandboxes would hold more than {most} VMs; pause or delete some, or raise max_vms")
        self._opening += count
        try:
            yield
        finally:
            self._opening -= count
