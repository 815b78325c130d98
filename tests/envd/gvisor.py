"""envd in gVisor, with no server around it."""

import itertools
from contextlib import asynccontextmanager

from storage.maps import Volume
from storage.sectors import file_deltas
from storage.store import BlobPin, Store
from storage.volumes import Volumes
from vmm import bootimage
from vmm.confinement.cgroups import Cgroup
from vmm.gvisor import root_image, runsc, spec
from vmm.gvisor.container import Container
from vmm.machine import MachineConfig


class Sandbox(Container):
    _numbers = itertools.count()

    def console(self):
        return self.explain("")

    async def capture(self):
        """Like a VM's, it leaves the guest paused."""
        await self.checkpoint(f"checkpoint-{next(self._numbers)}")
        await self.pause()


def build_root_image(folder, disk):
    """From an ext4 file, by way of a store in `folder`."""
    (store := Store(folder / "store")).open_for_writing()
    volumes = Volumes(store)
    with BlobPin(store) as pin:
        volume, _ = volumes.write(pin, Volume(disk.stat().st_size), file_deltas(disk))
    root_image.build(volumes, volume, image := folder / spec.ROOT_IMAGE, bootimage.cache_dir(), print)
    return image


@asynccontextmanager
async def bare_gvisor(folder, disk):
    image, sandbox = build_root_image(folder, disk), Sandbox(folder)
    try:
        await sandbox.create(runsc.usable(bootimage.cache_dir(), None, print), MachineConfig(), Cgroup({}))
        await sandbox.start()
        yield sandbox
    finally:
        await sandbox.kill()
        image.unlink()
