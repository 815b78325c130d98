"""Where a VM runs: a monitor's process on a memory image. It may move to a new pair while it is stopped."""

import asyncio
import socket
from contextlib import AsyncExitStack
from dataclasses import replace

from storage.concurrency import in_thread, uncancellable
from storage.disk.client import Disk
from storage.stalls import Stalls
from vmm.machine import PAGE, LaunchConfig, Machine, Monitor
from vmm.manifest import Manifest
from vmm.memory.delta import PrivatePages
from vmm.memory.image import Images, MemoryImage
from vmm.memory.rereads import Rereads
from vmm.process import with_console

_IMAGE_SECONDS = 2.0
"""How long a captured guest stays stopped for a fresh image. One that takes longer is there for a later capture."""


class VmPlacement:
    machine: Machine
    launch: LaunchConfig

    def __init__(self, monitor: Monitor, image: MemoryImage) -> None:
        self.monitor, self.image = monitor, image
        self.images: Images | None = None
        """Where it has `image` from, and returns it to. A monitor that only waits has no claim on its image."""
        self.private = PrivatePages()
        self.stalls: list[Stalls] = []
        """Of every monitor that it has had."""
        self._rereads = Rereads()
        self._wanted_image = image
        """The one that it last tried to move to."""

    @property
    def private_bytes(self) -> int:
        """As of the last capture."""
        return len(self.private.numbers) * PAGE

    def attach(self, machine: Machine) -> None:
        self.machine, self.private = machine, PrivatePages()
        self.stalls.append(machine.stalls)

    async def connect(self) -> socket.socket:
        return await self.machine.connect()

    def with_console(self, message: str) -> str:
        return with_console(message, self.machine.console())

    def should_move(self) -> bool:
        """Call it once for each capture."""
        able = self.images is not None and self.monitor.can_take_over and not self._wanted_image.moving
        return able and self._rereads.are_worth_a_move(self.private_bytes)

    async def move(self, manifest: Manifest, state: bytes, disk: Disk) -> None:
        """Restore its snapshot in a new monitor, which has no private pages. The old one ends only once that runs."""
        assert self.images
        images = self.images
        async with AsyncExitStack() as unused:  # It ends whichever pair the guest is not left on.
            image = self._wanted_image = images.acquire(manifest)
            unused.callback(lambda: images.release(image))
            await in_thread(disk.reconnect)
            machine = await self.monitor.prepare(replace(self.launch, image=image.path, disk=disk.endpoint))
            unused.push_async_callback(lambda: uncancellable(machine.kill()))
            await asyncio.wait_for(image.ready(), _IMAGE_SECONDS)
            await machine.restore(state)
            new, machine = machine, self.machine
            self.image, image = image, self.image
            self.attach(new)

    async def kill(self) -> None:
        await self.machine.kill()

    def release(self) -> None:
        """Once its monitor has ended."""
        self.private = PrivatePages()  # The copy is large, and a cycle or a traceback may keep this object for long.
        if self.images:
            self.images.release(self.image)
