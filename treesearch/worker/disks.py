"""Disks apart from any memory, for builds. It all blocks."""

import tempfile
from pathlib import Path

from storage.maps import Volume
from storage.sectors import file_deltas
from storage.store import BlobPin
from storage.volumes import Volumes
from vmm.bootimage.disk import blank_disk
from vmm.instance import Instance


def new(volumes: Volumes, pin: BlobPin, empty: Volume, contents: Volume | None) -> Volume:
    if contents is None:
        with tempfile.TemporaryDirectory() as folder:
            blank_disk(image := Path(folder, "disk"), empty.size)
            disk, _ = volumes.write(pin, empty, file_deltas(image))
    else:  # The same layers under a larger map. The file system on them keeps its size.
        maps = volumes.maps.get()
        disk = maps.update(pin, empty, maps.diff(Volume(contents.size), contents))
    pin.sync()
    return disk


def capture(volumes: Volumes, pin: BlobPin, stopped: Instance) -> Volume:
    stopped.disk.check()
    disk, _ = volumes.write(pin, stopped.manifest.disk, stopped.disk.changes())
    pin.sync()
    return disk
