"""Disks apart from any memory. Each result is a bare guest's snapshot with its disk replaced, so it can be restored."""

import tempfile
from pathlib import Path

from storage.concurrency import in_thread
from storage.maps import Volume
from storage.sectors import file_deltas
from storage.store import BlobPin
from storage.volumes import Volumes
from vmm.bootimage.disk import blank_disk
from vmm.instance import Instance
from vmm.manifest import Manifest


def blank(volumes: Volumes, lease: BlobPin, bare: Manifest) -> Manifest:
    with tempfile.TemporaryDirectory() as folder:
        blank_disk(image := Path(folder, "disk"), bare.disk.size)
        disk, _ = volumes.write(lease, bare.disk, file_deltas(image))
    return _over(lease, bare, disk)


def grown(volumes: Volumes, lease: BlobPin, bare: Manifest, disk: Volume) -> Manifest:
    """The same layers under a larger map. The file system on them keeps its size."""
    maps = volumes.maps.get()
    return _over(lease, bare, maps.update(lease, bare.disk, maps.diff(Volume(disk.size), disk)))


async def saved(volumes: Volumes, lease: BlobPin, bare: Manifest, instance: Instance) -> Manifest:
    def store() -> Manifest:
        instance.disk.check()
        return _over(lease, bare, volumes.write(lease, instance.manifest.disk, instance.disk.changes())[0])

    await instance.stop()
    return await in_thread(store)


def _over(lease: BlobPin, bare: Manifest, disk: Volume) -> Manifest:
    lease.sync()
    return bare.model_copy(update={"disk": disk})
