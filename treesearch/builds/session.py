"""One build's VMs, nodes and scratch files.

Every step that changes the disk is cached as a node of a hidden tree, under a key that says what the step did.
Such a node holds a disk and no memory of its own: its snapshot is a bare guest's, which has yet to mount it.
"""

import hashlib
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable
from contextlib import AbstractAsyncContextManager, ExitStack, asynccontextmanager
from dataclasses import replace
from typing import IO, Any

from storage.maps import Volume
from treesearch.builds.image_cache import ImageCache
from treesearch.builds.plan import Log
from treesearch.builds.shared import Make, SharedWork
from treesearch.context import Context
from treesearch.errors import InvalidRequest
from treesearch.guest.client import GuestClient
from treesearch.lineage import new_id
from treesearch.lineage.nodes import NewNode
from treesearch.lineage.templates import HIDDEN, TemplateRow
from treesearch.models.actions import ActionOptions
from treesearch.models.network import Network
from treesearch.models.records import Size, Timings
from treesearch.models.templates import Options
from treesearch.vm_queue import Ticket
from treesearch.worker import Capture
from vmm.machine import MachineConfig
from vmm.manifest import Manifest

Work = Callable[[GuestClient], Awaitable[None]]


def digest(*parts: object) -> str:
    """It is stored, so the `repr` of a part must never change."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


class BuildSession:
    """Each step gets a VM of its own, so no process outlives its step and no memory is stored. One runs at a time."""

    def __init__(
        self,
        context: Context,
        shared: SharedWork,
        project: str,
        image_cache: ImageCache,
        options: Options,
        log: Log,
        resources: ExitStack,
    ) -> None:
        self.context, self.shared, self.options, self.log = context, shared, options, log
        self._lineage, self._worker, self._resources = context.lineage, context.worker, resources
        self.project, self.image_cache = project, image_cache
        self.began = time.monotonic()
        context.require_networking(options.network)
        wanted = context.settings.network if options.network is None else options.network
        self.network = Network() if wanted is True else wanted or None
        self.steps: list[str] = []
        """The nodes that the build went through. No prune takes them before it ends."""

    def exclusive(self, key: Hashable) -> AbstractAsyncContextManager[None]:
        """Any of the options may decide whether the same work succeeds."""
        return self.shared.exclusive((self.project, key), self.options.model_dump(include=set(Options.model_fields)))

    def scratch(self) -> IO[bytes]:
        """Gone once it is closed, the build ends or the server starts again."""
        path = self.context.settings.data_dir / "run" / new_id()
        return self._resources.enter_context(self.context.bytes.scratch(self.project, path, temporary=True))

    def with_options(self, inherited: MachineConfig) -> MachineConfig:
        chosen = self.options.model_dump(include={"vcpus", "memory_mib", "disk_mib"}, exclude_none=True)
        return replace(inherited, **chosen)

    def disk(self, node: str) -> Volume:
        return self._lineage.nodes.manifest(node).disk

    async def bare(self, machine: MachineConfig) -> Manifest:
        return (await self.shared.bare(machine, self.project)).manifest

    async def blank(self, machine: MachineConfig) -> str:
        root = await self._root(bare := await self.shared.bare(machine, self.project))
        return await self._child(root, ("blank", machine.disk_mib), lambda: self._worker.vms.new_disk(bare.manifest))

    async def stacked(self, what: object, layers: Callable[[], Awaitable[list[dict[str, Any]]]]) -> str:
        """A disk that is made of overlaybd layers as they are. It brings its own size."""

        async def make() -> Capture:
            disk, pin, blobs = await self._worker.blobs.stack_layers(found := await layers())
            try:
                bare = await self.bare(replace(self.with_options(MachineConfig()), disk_mib=disk.size >> 20))
            except BaseException:
                await self._worker.blobs.release(pin, abandon=True)
                raise
            copied = sum(os.path.getsize(layer["file"]) for layer in found if "file" in layer)
            return Capture(bare.model_copy(update={"disk": disk}), pin, blobs, Size(stored=copied), Timings())

        return await self._child(await self._root(await self.shared.bare(MachineConfig(), self.project)), what, make)

    async def of_template(self, template: TemplateRow, machine: MachineConfig) -> str:
        """Its disk as it would be after a clean shutdown."""
        self._worker.vms.require_features(template.manifest.runtime, ["build"])

        async def make() -> Capture:
            bare = await self.bare(replace(machine, disk_mib=template.manifest.machine_config.disk_mib))
            async with self._slot(), self.context.open_vm(template.manifest) as guest:
                return await self._seal(bare, guest)

        return await self.grown(await self._child(await self._root(template), "sealed", make), machine)

    async def grown(self, node: str, machine: MachineConfig) -> str:
        disk, size = self.disk(node), machine.disk_mib << 20
        if size < disk.size:
            raise InvalidRequest(f"a disk cannot shrink; `disk_mib` must be at least {disk.size >> 20}")
        if size == disk.size:
            return node
        bare = await self.bare(machine)
        wider = await self._child(node, ("wider", size), lambda: self._worker.vms.new_disk(bare, disk))

        async def resize() -> Capture:
            async with self.guest(wider, machine, only_disk=True, grow_to=size) as guest:
                return await self._seal(bare, guest)

        return await self._child(wider, "resized", resize)

    async def step(
        self,
        parent: str,
        machine: MachineConfig,
        what: object,
        work: Work,
        afresh: bool = False,
        online: bool = False,
        only_disk: bool = False,
    ) -> str:
        async def make() -> Capture:
            bare = await self.bare(machine)
            async with self.guest(parent, machine, online, only_disk) as guest:
                await work(guest)
                return await self._seal(bare, guest)

        return await self._child(parent, what, make, afresh, quiet=False)

    def cached(self, parent: str, what: object, quiet: bool = False) -> str | None:
        found = self._lineage.nodes.by_key(self._lineage.nodes.header(parent).tree, digest(parent, what))
        if not found or found.state != "ready":
            return None
        if not quiet:
            self.log("cached")
        return self._keep(found.id)

    @asynccontextmanager
    async def guest(
        self, node: str, machine: MachineConfig, online: bool = False, only_disk: bool = False, grow_to: int = 0
    ) -> AsyncIterator[GuestClient]:
        """A VM that has just mounted the node's disk."""
        manifest = (await self.bare(machine)).model_copy(update={"disk": self.disk(node)})
        async with self._slot(), self.context.open_vm(manifest, self.network if online else None) as guest:
            await self._worker.vms.allow(guest.vm, self.context.bytes.of_project(self.project))
            await guest.disk.attach(only_disk, grow_to)
            yield guest

    def _slot(self) -> AbstractAsyncContextManager[Ticket]:
        """A project's builds take their turns as one tree."""
        return self.context.queue.holding(Ticket(self.project))

    async def _root(self, template: TemplateRow) -> str:
        """Each template that is built on has a tree, which keeps its blobs. All images share one."""
        trees = self._lineage.trees
        name = f"{HIDDEN}{'images' if template.name.startswith(HIDDEN) else template.id}"
        async with self._lineage.writing():
            root = trees.get(trees.named(self.project, name) or trees.add(self.project, name, template)).root
        self._resources.enter_context(self.context.protect(root))
        return root

    async def _child(self, parent: str, what: object, make: Make, afresh: bool = False, quiet: bool = True) -> str:
        """The node that `what` leads to."""
        header, key = self._lineage.nodes.header(parent), digest(parent, what)
        async with self.exclusive(key):
            if not afresh and (earlier := self.cached(parent, what, quiet)):
                return earlier
            self.context.bytes.require_quota(self.project)
            capture = await make()

            def add() -> str:
                self.context.bytes.require_quota(self.project, capture.size.stored)
                self._lineage.build_cache(self.project).free_key(header.tree, key)
                marks = ActionOptions(key=key, metadata={"cached": True} if self.options.cached else None)
                new = NewNode(capture.manifest, capture.blobs, capture.size, options=marks)
                return self._keep(self._lineage.nodes.add(header.tree, header, new))

            return await self.shared.commit(capture, add)

    def _keep(self, node: str) -> str:
        self._resources.enter_context(self.context.protect(node))
        self.steps.append(node)
        return node

    async def _seal(self, bare: Manifest, guest: GuestClient) -> Capture:
        await guest.disk.seal()
        return await self._worker.vms.capture_disk(guest.vm, bare)
