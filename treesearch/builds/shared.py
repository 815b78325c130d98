"""What all builds share: turns at the same work, and the templates that are booted."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import TypeVar
from weakref import WeakValueDictionary

from storage.concurrency import uncancellable
from treesearch.context import Context
from treesearch.errors import TreesearchError
from treesearch.lineage.templates import HIDDEN, TemplateRow
from treesearch.vm_queue import Ticket
from treesearch.worker import Capture
from vmm.machine import MachineConfig

T = TypeVar("T")
Make = Callable[[], Awaitable[Capture]]


@dataclass
class _WorkLock:
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    failure: TreesearchError | None = None
    conditions: object = None


class SharedWork:
    def __init__(self, context: Context) -> None:
        self._context, self._lineage = context, context.lineage
        self._locks: WeakValueDictionary[Hashable, _WorkLock] = WeakValueDictionary()

    @asynccontextmanager
    async def exclusive(self, key: Hashable, conditions: object = None) -> AsyncIterator[None]:
        """Builds that need the same thing take turns, so the first makes it and the others find it.

        If it fails, so do those that were waiting on equal `conditions`. If it is cancelled, the next one takes over.
        """
        entry = self._locks.setdefault(key, _WorkLock())
        earlier = entry.failure
        async with entry.lock:
            if entry.failure and entry.failure is not earlier and entry.conditions == conditions:
                raise TreesearchError.from_json(entry.failure.to_json())
            try:
                yield
            except TreesearchError as error:
                entry.failure, entry.conditions = TreesearchError.from_json(error.to_json()), conditions
                raise

    async def ensure_template(self, name: str, version: str, make: Make, project: str | None = None) -> TemplateRow:
        """For a template that is booted, and not built from steps. All share it, but `project` gives the slot."""
        templates = self._lineage.templates
        if (found := templates.find(name)) and found.version == version:
            return found
        # The slot comes first, or other projects would wait behind this one's quota.
        async with self._context.queue.holding(Ticket(project)), self.exclusive(name):
            if not (found := templates.find(name)) or found.version != version:
                capture = await make()
                await self.commit(capture, lambda: templates.add(name, version, capture.manifest, capture.blobs, False))
        return templates.get(name)

    async def bare(self, machine: MachineConfig, project: str) -> TemplateRow:
        """A guest that has yet to mount a disk."""
        name = f"{HIDDEN}{machine.vcpus}-{machine.memory_mib}-{machine.disk_mib}"
        version = self._lineage.templates.get("base").version
        return await self.ensure_template(name, version, lambda: self._context.worker.vms.bare(machine), project)

    async def commit(self, capture: Capture, record: Callable[[], T]) -> T:
        """Record the capture in a transaction, or else abandon it."""

        async def write() -> T:
            committed = False
            try:
                async with self._lineage.writing():
                    result = record()
                committed = True
                return result
            finally:
                await self._context.worker.blobs.release(capture.pin, abandon=not committed)

        return await uncancellable(write())
