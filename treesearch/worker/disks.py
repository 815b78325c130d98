"""A new disk for a build, apart from any memory. Blocks."""

import tempfile
from pathlib import Path

from storage.maps import Volume
from storage.sectors import file_deltas
from storage.store import BlobPin
from storage.volumes import Volumes
from vmm.bootimage.disk import blank_disk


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
