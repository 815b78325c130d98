"""Services on machines of a megabyte that never run, for what concerns only records and blobs."""

import os

import numpy as np

from storage.maps import Volume
from storage.sectors import SECTOR, Delta
from storage.store import BlobPin
from tests.storage.helpers import contents
from treesearch.lineage.nodes import NewNode
from treesearch.models.requests import OpenTree
from vmm.compatibility import Compatibility
from vmm.machine import MachineConfig
from vmm.manifest import Manifest

BLANK = Manifest(
    machine_config=MachineConfig(1, 1, 1),
    compatibility=Compatibility("qemu", "1.0.0", "tcg", "x86_64", "none", 1),
    state="",
    memory=Volume(1 << 20),
    disk=Volume(1 << 20),
    boot="boot",
)


def _written(service, manifest, start, end, data=None, mask=255, scope=None):
    volumes = service.context.worker.blobs.volumes
    data = np.frombuffer(data or os.urandom((end - start) * SECTOR), np.uint8).reshape(-1, SECTOR) & mask
    with BlobPin(volumes.store, scope=scope) as lease:
        disk, _ = volumes.write(lease, manifest.disk, [Delta(np.arange(start, end), data)])
        return manifest.model_copy(update={"disk": disk, "state": lease.put([os.urandom(99)])}), lease.digests


async def plant(service, name="work", project="default"):
    async with service.lineage.writing():
        service.lineage.templates.add("small", "1", *_written(service, BLANK, 0, 2048), derived=False)
    return await service.trees.open(project, OpenTree(name=name, template="small"))


async def grow(service, parent, start=0, end=8, data=None, mask=255):
    """A child that has rewritten those sectors, with `data` or with bytes that are random in the bits of `mask`."""
    nodes = service.lineage.nodes
    async with service.lineage.writing():
        place = nodes.header(parent)
        written = _written(service, nodes.manifest(parent), start, end, data, mask, place.tree)
        return nodes.add(place.tree, place, NewNode(*written))


def disk(service, node):
    return contents(service.context.worker.blobs.volumes, service.lineage.nodes.manifest(node).disk)
