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
from treesearch.builds.step_cache import StepCache, digest, terms_of
from treesearch.context import Context, Guest
from treesearch.errors import InvalidRequest
from treesearch.lineage.templates import TemplateRow
from treesearch.models.network import Network
from treesearch.models.records import Size, Timings
from treesearch.models.templates import Options
from treesearch.worker import Capture
from vmm.machine import MachineConfig
from vmm.manifest import Manifest

_SLOW = 600


class BuildSession:
    """Each step gets a VM of its own, so no process outlives its step and no memory is stored. One runs at a time."""

    def __init__(self, context: Context, cache: StepCache, options: Options, log: Log, resources: ExitStack) -> None:
        self.context, self.options, self.log = context, options, log
        self._cache, self._resources = cache, resources
        self.known_images, self.began = cache.images, time.monotonic()
        wanted = context.settings.network if options.network is None else options.network
        if wanted and not context.settings.network:
            raise InvalidRequest("this server has networking off; start it with TREESEARCH_NETWORK=true")
        self.network = Network() if wanted is True else wanted or None
        self.steps: list[str] = []
        """The nodes that the build went through."""

    def turn(self, *what: object) -> AbstractAsyncContextManager[None]:
        return self._cache.turn(digest(*what), terms_of(self.options))

    def asking(self, image: object, accesses: set[str]) -> AbstractAsyncContextManager[None]:
        """The turn to ask a registry about an image, which builds take whatever their other options are."""
        return self._cache.turn(digest("image", image), accesses)

    def scratch(self) -> IO[bytes]:
        """Gone once it is closed, the build ends or the server starts again."""
        return self._resources.enter_context(tempfile.NamedTemporaryFile(dir=self.context.settings.data_dir / "run"))

    def machine_config(self, inherited: MachineConfig) -> MachineConfig:
        chosen = self.options.model_dump(include={"vcpus", "memory_mib", "disk_mib"}, exclude_none=True)
        return replace(inherited, **chosen)

    def disk(self, node: str) -> Volume:
        return self.context.lineage.nodes.manifest(node).disk

    async def bare(self, machine_config: MachineConfig) -> Manifest:
        return (await self._cache.bare(machine_config)).manifest

    async def images(self, machine_config: MachineConfig) -> str:
        """The node that all images descend from."""
        return await self._root(await self._cache.bare(machine_config))

    async def blank(self, machine_config: MachineConfig) -> str:
        async def make() -> Capture:
            return await self.context.worker.vms.new_disk(await self.bare(machine_config))

        return (await self.child(await self.images(machine_config), ("blank", machine_config.disk_mib), make))[0]

    async def stacked(self, what: object, stack: Callable[[], Awaitable[tuple[Volume, str, list[str]]]]) -> str:
        """A disk that is made of overlaybd layers as they are. It brings its own size."""

        async def make() -> Capture:
            disk, lease, blobs = await stack()
            try:
                bare = await self.bare(replace(self.machine_config(MachineConfig()), disk_mib=disk.size >> 20))
            except BaseException:
                await self.context.worker.blobs.release(lease, abandon=True)
                raise
            return Capture(bare.model_copy(update={"disk": disk}), lease, blobs, Size(), Timings())

        return (await self.child(await self.images(MachineConfig()), what, make))[0]

    async def of_template(self, template: TemplateRow, machine_config: MachineConfig) -> str:
        """Its disk as it would be after a clean shutdown."""

        async def make() -> Capture:
            bare = await self.bare(replace(machine_config, disk_mib=template.manifest.machine_config.disk_mib))
            async with self._open(template.manifest) as guest:
                return await self._seal(bare, guest)

        return await self.grown((await self.child(await self._root(template), "sealed", make))[0], machine_config)

    async def grown(self, node: str, machine_config: MachineConfig) -> str:
        disk, size = self.disk(node), machine_config.disk_mib << 20
        if size < disk.size:
            raise InvalidRequest(f"a disk cannot shrink; `disk_mib` must be at least {disk.size >> 20}")
        if size == disk.size:
            return node
        bare = await self.bare(machine_config)
        wider, _ = await self.child(node, ("wider", size), lambda: self.context.worker.vms.new_disk(bare, disk))

        async def resize() -> Capture:
            async with self.guest(wider, machine_config, only_disk=True, grow_to=size) as guest:
                return await self._seal(bare, guest)

        return (await self.child(wider, "resized", resize))[0]

    async def step(
        self,
        parent: str,
        machine_config: MachineConfig,
        what: object,
        work: Callable[[Guest], Awaitable[None]],
        afresh: bool = False,
        online: bool = False,
        only_disk: bool = False,
    ) -> str:
        async def make() -> Capture:
            async with self.guest(parent, machine_config, online, only_disk=only_disk) as guest:
                await work(guest)
                return await self._seal(await self.bare(machine_config), guest)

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
        self, node: str, machine_config: MachineConfig, online: bool = False, **attach: object
    ) -> AsyncIterator[Guest]:
        """A VM that has just mounted the node's disk."""
        manifest = (await self.bare(machine_config)).model_copy(update={"disk": self.disk(node)})
        async with self._open(manifest, self.network if online else None) as guest:
            await guest.call("attach", _SLOW, **attach)
            yield guest

    async def _root(self, template: TemplateRow) -> str:
        self._resources.enter_context(self.context.holding(root := await self._cache.root(template)))
        return root

    async def _seal(self, bare: Manifest, guest: Guest) -> Capture:
        await guest.call("seal", _SLOW)
        return await self.context.worker.vms.capture_disk(guest.vm, bare)

    @asynccontextmanager
    async def _open(self, manifest: Manifest, network: Network | None = None) -> AsyncIterator[Guest]:
        worker = self.context.worker
        vm = await worker.vms.open(manifest, network)
        try:
            yield Guest(worker.vms, vm)
        finally:
            await uncancellable(worker.vms.close(vm))
