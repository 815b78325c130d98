"""Every step that changes the disk is kept as a node of a hidden tree, under a key that says what the step did.

Such a node holds a disk and no memory of its own: its snapshot is a bare guest's, which has yet to mount it.
"""

import asyncio
import hashlib
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass, field
from typing import TypeVar
from weakref import WeakValueDictionary

from storage.concurrency import uncancellable
from treesearch.builds.image_cache import ImageCache
from treesearch.context import Context
from treesearch.errors import TreesearchError
from treesearch.lineage.nodes import NewNode
from treesearch.lineage.templates import HIDDEN, TemplateRow
from treesearch.models.actions import ActionOptions
from treesearch.models.templates import Options
from treesearch.worker import Capture
from vmm.machine import MachineConfig

T = TypeVar("T")


def conditions_of(options: Options) -> object:
    """All that may decide whether the same work succeeds."""
    return options.model_dump(include=set(Options.model_fields))


def digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


@dataclass
class _StepLock:
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    failure: TreesearchError | None = None
    conditions: object = None


class StepCache:
    def __init__(self, context: Context) -> None:
        self._context, self._lineage = context, context.lineage
        self._locks: WeakValueDictionary[str, _StepLock] = WeakValueDictionary()
        self.images = ImageCache(context.settings.data_dir / "images")

    @asynccontextmanager
    async def exclusive(self, key: str, conditions: object = None) -> AsyncIterator[None]:
        """Builds that need the same thing take turns, so the first makes it and the others find it.

        If it fails, so do those that were waiting on equal `conditions`. If it is cancelled, the next one takes over.
        """
        entry = self._locks.setdefault(key, _StepLock())
        earlier = entry.failure
        async with entry.lock:
            if entry.failure and entry.failure is not earlier and entry.conditions == conditions:
                raise TreesearchError.from_json(entry.failure.to_json())
            try:
                yield
            except TreesearchError as error:
                entry.failure, entry.conditions = TreesearchError.from_json(error.to_json()), conditions
                raise

    async def ensure_template(self, name: str, version: str, make: Callable[[], Awaitable[Capture]]) -> TemplateRow:
        """For a template that is booted, and not built from steps."""
        templates = self._lineage.templates
        async with self.exclusive(name):
            if not (found := templates.find(name)) or found.version != version:
                capture = await make()
                await self.commit(capture, lambda: templates.add(name, version, capture.manifest, capture.blobs, False))
        return templates.get(name)

    async def bare(self, machine: MachineConfig) -> TemplateRow:
        name = f"{HIDDEN}{machine.vcpus}-{machine.memory_mib}-{machine.disk_mib}"
        version = self._lineage.templates.get("base").version
        return await self.ensure_template(name, version, lambda: self._context.worker.vms.bare(machine))

    async def root(self, template: TemplateRow) -> str:
        """Each template that is built on has a tree, which keeps its blobs. All images share one."""
        trees = self._lineage.trees
        name = f"{HIDDEN}{'images' if template.name.startswith(HIDDEN) else template.id}"
        async with self._lineage.writing():
            return trees.get(trees.named(name) or trees.add(name, template)).root

    def find(self, parent: str, what: object, held: ExitStack) -> str | None:
        nodes = self._lineage.nodes
        found = nodes.by_key(nodes.header(parent).tree, digest(parent, what))
        if not found or found.state != "ready":
            return None
        held.enter_context(self._context.protect(found.id))
        return found.id

    async def child(
        self,
        parent: str,
        what: object,
        make: Callable[[], Awaitable[Capture]],
        held: ExitStack,
        options: Options,
        afresh: bool,
    ) -> tuple[str, bool]:
        """The node that `what` leads to, kept from prunes by `held`, and whether it was there already."""
        nodes, key = self._lineage.nodes, digest(parent, what)
        header = nodes.header(parent)
        async with self.exclusive(key, conditions_of(options)):
            if not afresh and (earlier := self.find(parent, what, held)):
                return earlier, True
            capture = await make()

            def add() -> str:
                self._lineage.build_cache.free_key(header.tree, key)
                marks = ActionOptions(key=key, metadata={"cached": True} if options.cached else None)
                node = nodes.add(
                    header.tree, header, NewNode(capture.manifest, capture.blobs, capture.size, options=marks)
                )
                held.enter_context(self._context.protect(node))
                return node

            return await self.commit(capture, add), False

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
