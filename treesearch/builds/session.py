"""One build's VMs, nodes and scratch files."""

import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, ExitStack, asynccontextmanager
from dataclasses import replace
from typing import IO

from storage.concurrency import uncancellable
from storage.maps import Volume
from treesearch.builds.plan import Log
from treesearch.builds.shared import StepCache, conditions_of, digest
from treesearch.context import Context
from treesearch.errors import InvalidRequest
from treesearch.guest.client import GuestClient
from treesearch.lineage.templates import TemplateRow
from treesearch.models.network import Network
from treesearch.models.records import Size, Timings
from treesearch.models.templates import Options
from treesearch.worker import Capture
from vmm.machine import MachineConfig
from vmm.manifest import Manifest


class BuildSession:
    """Each step gets a VM of its own, so no process outlives its step and no memory is stored. One runs at a time."""

    def __init__(self, context: Context, cache: StepCache, options: Options, log: Log, resources: ExitStack) -> None:
        self.context, self.options, self.log = context, options, log
        self._cache, self._resources, self.commit = cache, resources, cache.commit
        self.image_cache, self.began = cache.images, time.monotonic()
        wanted = context.settings.network if options.network is None else options.network
        if wanted and not context.settings.network:
            raise InvalidRequest("this server has networking off; start it with TREESEARCH_NETWORK=true")
        self.network = Network() if wanted is True else wanted or None
        self.steps: list[str] = []
        """The nodes that the build went through."""

    def exclusive(self, *what: object) -> AbstractAsyncContextManager[None]:
        return self._cache.exclusive(digest(*what), conditions_of(self.options))

    def exclusive_lookup(self, image: object, login_hashes: set[str]) -> AbstractAsyncContextManager[None]:
        """One build at a time asks a registry about an image, whatever their other options are."""
        return self._cache.exclusive(digest("image", image), login_hashes)

    def scratch(self) -> IO[bytes]:
        """Gone once it is closed, the build ends or the server starts again."""
        return self._resources.enter_context(tempfile.NamedTemporaryFile(dir=self.context.settings.data_dir / "run"))

    def with_options(self, inherited: MachineConfig) -> MachineConfig:
        chosen = self.options.model_dump(include={"vcpus", "memory_mib", "disk_mib"}, exclude_none=True)
        return replace(inherited, **chosen)

    def disk(self, node: str) -> Volume:
        return self.context.lineage.nodes.manifest(node).disk

    async def bare(self, machine: MachineConfig) -> Manifest:
        return (await self._cache.bare(machine)).manifest

    async def images_root(self, machine: MachineConfig) -> str:
        """The node that all images descend from."""
        return await self._root(await self._cache.bare(machine))

    async def blank(self, machine: MachineConfig) -> str:
        async def make() -> Capture:
            return await self.context.worker.vms.new_disk(await self.bare(machine))

        return (await self.child(await self.images_root(machine), ("blank", machine.disk_mib), make))[0]

    async def stacked(self, what: object, stack: Callable[[], Awaitable[tuple[Volume, str, list[str]]]]) -> str:
        """A disk that is made of overlaybd layers as they are. It brings its own size."""

        async def make() -> Capture:
            disk, pin, blobs = await stack()
            try:
                bare = await self.bare(replace(self.with_options(MachineConfig()), disk_mib=disk.size >> 20))
            except BaseException:
                await self.context.worker.blobs.release(pin, abandon=True)
                raise
            return Capture(bare.model_copy(update={"disk": disk}), pin, blobs, Size(), Timings())

        return (await self.child(await self.images_root(MachineConfig()), what, make))[0]

    async def of_template(self, template: TemplateRow, machine: MachineConfig) -> str:
        """Its disk as it would be after a clean shutdown."""

        async def make() -> Capture:
            bare = await self.bare(replace(machine, disk_mib=template.manifest.machine_config.disk_mib))
            async with self._open(template.manifest) as guest:
                return await self._seal(bare, guest)

        return await self.grown((await self.child(await self._root(template), "sealed", make))[0], machine)

    async def grown(self, node: str, machine: MachineConfig) -> str:
        disk, size = self.disk(node), machine.disk_mib << 20
        if size < disk.size:
            raise InvalidRequest(f"a disk cannot shrink; `disk_mib` must be at least {disk.size >> 20}")
        if size == disk.size:
            return node
        bare = await self.bare(machine)
        wider, _ = await self.child(node, ("wider", size), lambda: self.context.worker.vms.new_disk(bare, disk))

        async def resize() -> Capture:
            async with self.guest(wider, machine, only_disk=True, grow_to=size) as guest:
                return await self._seal(bare, guest)

        return (await self.child(wider, "resized", resize))[0]

    async def step(
        self,
        parent: str,
        machine: MachineConfig,
        what: object,
        work: Callable[[GuestClient], Awaitable[None]],
        afresh: bool = False,
        online: bool = False,
        only_disk: bool = False,
    ) -> str:
        async def make() -> Capture:
            async with self.guest(parent, machine, online, only_disk=only_disk) as guest:
                await work(guest)
                return await self._seal(await self.bare(machine), guest)

        node, cached = await self.child(parent, what, make, afresh)
        if cached:
            self.log("cached")
        return node

    def find(self, parent: str, what: object) -> str | None:
        if node := self._cache.find(parent, what, self._resources):
            self.steps.append(node)
        return node

    async def child(
        self, parent: str, what: object, make: Callable[[], Awaitable[Capture]], afresh: bool = False
    ) -> tuple[str, bool]:
        node, cached = await self._cache.child(parent, what, make, self._resources, self.options, afresh)
        self.steps.append(node)
        return node, cached

    @asynccontextmanager
    async def guest(
        self, node: str, machine: MachineConfig, online: bool = False, only_disk: bool = False, grow_to: int = 0
    ) -> AsyncIterator[GuestClient]:
        """A VM that has just mounted the node's disk."""
        manifest = (await self.bare(machine)).model_copy(update={"disk": self.disk(node)})
        async with self._open(manifest, self.network if online else None) as guest:
            await guest.disk.attach(only_disk, grow_to)
            yield guest

    async def _root(self, template: TemplateRow) -> str:
        self._resources.enter_context(self.context.protect(root := await self._cache.root(template)))
        return root

    async def _seal(self, bare: Manifest, guest: GuestClient) -> Capture:
        await guest.disk.seal()
        return await self.context.worker.vms.capture_disk(guest.vm, bare)

    @asynccontextmanager
    async def _open(self, manifest: Manifest, network: Network | None = None) -> AsyncIterator[GuestClient]:
        worker = self.context.worker
        vm = await worker.vms.open(manifest, network)
        try:
            yield GuestClient(worker.vms, vm)
        finally:
            await uncancellable(worker.vms.close(vm))
