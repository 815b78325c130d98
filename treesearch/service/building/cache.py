"""Every step that changes the disk is kept as a node of a hidden tree, under a key that says what the step did.

Such a node holds a disk and no memory of its own: its snapshot is a bare guest's, which has yet to mount it.
"""

import asyncio
import hashlib
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager
from weakref import WeakValueDictionary

from treesearch.actions import Edge
from treesearch.lineage.nodes import NewNode
from treesearch.lineage.templates import HIDDEN, Template
from treesearch.service.context import Context
from treesearch.worker import Capture
from vmm.machine import Shape
from vmm.tasks import finish


def digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


class Cache:
    def __init__(self, context: Context) -> None:
        self._context, self._lineage = context, context.lineage
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def turn(self, *what: object) -> asyncio.Lock:
        """Builds that need the same thing take turns, so the first makes it and the others find it."""
        return self._locks.setdefault(digest(*what), asyncio.Lock())

    async def bare(self, shape: Shape) -> Template:
        templates = self._lineage.templates
        name, version = f"{HIDDEN}{shape.vcpus}-{shape.memory_mib}-{shape.disk_mib}", templates.get("base").version
        async with self.turn(name):
            if not (found := templates.find(name)) or found.version != version:
                capture = await self._context.worker.bare(shape)
                await self.commit(capture, lambda: templates.add(name, version, capture.manifest, capture.blobs, False))
        return templates.get(name)

    async def root(self, template: Template) -> str:
        """Each template that is built on has a tree, which keeps its blobs. All images share one."""
        trees = self._lineage.trees
        name = f"{HIDDEN}{'images' if template.name.startswith(HIDDEN) else template.id}"
        async with self._lineage.writing():
            return trees.get(trees.named(name) or trees.add(name, template)).root

    def trees(self) -> list[str]:
        return self._lineage.db.values("select id from trees where name glob ?", f"{HIDDEN}*")

    def find(self, parent: str, what: object, held: ExitStack) -> str | None:
        nodes = self._lineage.nodes
        found = nodes.by_key(nodes.place(parent).tree, digest(parent, what))
        if not found or found.state != "ready":
            return None
        held.enter_context(self._context.holding(found.id))
        return found.id

    async def child(
        self, parent: str, what: object, make: Callable[[], Awaitable[Capture]], held: ExitStack, afresh: bool
    ) -> tuple[str, bool]:
        """The node that `what` leads to, kept from prunes by `held`, and whether it was there already."""
        nodes, key = self._lineage.nodes, digest(parent, what)
        place = nodes.place(parent)
        async with self.turn(key):
            if not afresh and (earlier := self.find(parent, what, held)):
                return earlier, True
            capture, made = await make(), []

            def add() -> None:
                self._lineage.db.run("update nodes set key = null where tree = ? and key = ?", place.tree, key)
                new = NewNode(capture.manifest, capture.blobs, capture.size, edge=Edge(key=key))
                made.append(nodes.add(place.tree, place, new))
                held.enter_context(self._context.holding(made[0]))

            await self.commit(capture, add)
            return made[0], False

    async def commit(self, capture: Capture, record: Callable[[], None]) -> None:
        async def write() -> None:
            async with self._releasing(capture), self._lineage.writing():
                record()

        await finish(write())

    @asynccontextmanager
    async def _releasing(self, capture: Capture) -> AsyncIterator[None]:
        recorded = False
        try:
            yield
            recorded = True
        finally:
            await self._context.worker.release(capture.lease, abandon=not recorded)
