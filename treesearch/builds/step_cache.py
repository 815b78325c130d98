"""Every step that changes the disk is kept as a node of a hidden tree, under a key that says what the step did.

Such a node holds a disk and no memory of its own: its snapshot is a bare guest's, which has yet to mount it.
"""

import asyncio
import hashlib
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass, field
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


def terms_of(options: Options) -> object:
    """All that may decide whether the same work succeeds."""
    return options.model_dump(include=set(Options.model_fields))


def digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


@dataclass
class _Queue:
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    failure: TreesearchError | None = None
    terms: object = None


class StepCache:
    def __init__(self, context: Context) -> None:
        self._context, self._lineage = context, context.lineage
        self._queues: WeakValueDictionary[str, _Queue] = WeakValueDictionary()
        self.images = ImageCache(context.settings.data_dir / "images")

    @asynccontextmanager
    async def turn(self, key: str, terms: object = None) -> AsyncIterator[None]:
        """Builds that need the same thing take turns, so the first makes it and the others find it.

        If it fails, so do those that were waiting on equal `terms`. If it is cancelled, the next one takes over.
        """
        queue = self._queues.setdefault(key, _Queue())
        earlier = queue.failure
        async with queue.lock:
            if queue.failure and queue.failure is not earlier and queue.terms == terms:
                raise TreesearchError.from_json(queue.failure.to_json())
            try:
                yield
            except TreesearchError as error:
                queue.failure, queue.terms = TreesearchError.from_json(error.to_json()), terms
                raise

    async def bare(self, machine_config: MachineConfig) -> TemplateRow:
        templates = self._lineage.templates
        name, version = (
            f"{HIDDEN}{machine_config.vcpus}-{machine_config.memory_mib}-{machine_config.disk_mib}",
            templates.get("base").version,
        )
        async with self.turn(name):
            if not (found := templates.find(name)) or found.version != version:
                capture = await self._context.worker.vms.bare(machine_config)
                await self.commit(capture, lambda: templates.add(name, version, capture.manifest, capture.blobs, False))
        return templates.get(name)

    async def root(self, template: TemplateRow) -> str:
        """Each template that is built on has a tree, which keeps its blobs. All images share one."""
        trees = self._lineage.trees
        name = f"{HIDDEN}{'images' if template.name.startswith(HIDDEN) else template.id}"
        async with self._lineage.writing():
            return trees.get(trees.named(name) or trees.add(name, template)).root

    def trees(self) -> list[str]:
        return self._lineage.db.values("select id from trees where name glob ?", f"{HIDDEN}*")

    def find(self, parent: str, what: object, held: ExitStack) -> str | None:
        nodes = self._lineage.nodes
        found = nodes.by_key(nodes.header(parent).tree, digest(parent, what))
        if not found or found.state != "ready":
            return None
        held.enter_context(self._context.holding(found.id))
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
        place = nodes.header(parent)
        async with self.turn(key, terms_of(options)):
            if not afresh and (earlier := self.find(parent, what, held)):
                return earlier, True
            capture, made = await make(), []

            def add() -> None:
                self._lineage.db.run("update nodes set key = null where tree = ? and key = ?", place.tree, key)
                edge = ActionOptions(key=key, metadata={"cached": True} if options.cached else None)
                new = NewNode(capture.manifest, capture.blobs, capture.size, options=edge)
                made.append(nodes.add(place.tree, place, new))
                held.enter_context(self._context.holding(made[0]))

            await self.commit(capture, add)
            return made[0], False

    async def commit(self, capture: Capture, record: Callable[[], None]) -> None:
        async def write() -> None:
            async with self._releasing(capture), self._lineage.writing():
                record()

        await uncancellable(write())

    @asynccontextmanager
    async def _releasing(self, capture: Capture) -> AsyncIterator[None]:
        recorded = False
        try:
            yield
            recorded = True
        finally:
            await self._context.worker.blobs.release(capture.pin, abandon=not recorded)
