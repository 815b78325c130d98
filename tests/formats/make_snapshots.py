"""`python -m tests.formats.make_snapshots` writes a store with every form of snapshot that this release writes.

Run it once for each new format of a manifest or of a blob, and never over a sample that has been released.
As in make.py, the machines are tiny and never ran, and the hashes to expect are of the bytes that were given.
"""

import asyncio
import hashlib
import json
import random
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np

from storage.collect import collect
from storage.compression.compressor import Compressor
from storage.maps import Volume
from storage.sectors import SECTOR, Delta
from storage.sharing import Copied
from storage.store import BlobPin, Store
from storage.volumes import Volumes
from tests.formats.make import portable
from tests.repository.small import BLANK
from tests.storage.helpers import applied
from vmm.compatibility import GVISOR, Compatibility
from vmm.gvisor import checkpoints
from vmm.machine import PAGE, MachineConfig
from vmm.manifest import FORMAT, memory_size

FOLDER = Path(__file__).with_name("snapshots")
RANDOM = random.Random(0)


def hashes(parts):
    return {name: hashlib.sha256(data).hexdigest() for name, data in parts.items()}


def sectors(count):
    """They differ from each other, and compress well."""
    return b"".join(RANDOM.randbytes(4) * (SECTOR // 4) for _ in range(count))


def delta(start, data):
    return Delta(start + np.arange(len(data) // SECTOR), np.frombuffer(data, np.uint8).reshape(-1, SECTOR))


def of_vms(volumes):
    """Sectors that are displaced in each way, and some of them in a layer that has been repacked."""

    def child(parent, memory, disk):
        (manifest, before), state = parent, sectors(32)
        with BlobPin(volumes.store, scope="tree") as pin:
            read = Copied(manifest.disk, lambda: np.arange(2048))
            new = {"disk": volumes.write(pin, manifest.disk, [disk])[0], "state": pin.put([state])}
            new["memory"] = volumes.write(pin, manifest.memory, [memory], read)[0]
        parts = {"memory": applied(before["memory"], memory), "disk": applied(before["disk"], disk), "state": state}
        return manifest.model_copy(update=new), parts

    blank = BLANK, {"memory": bytes(BLANK.memory.size), "disk": bytes(BLANK.disk.size)}
    file, imported = sectors(2048), sectors(1600)
    pruned = child(blank, delta(0, sectors(8)), delta(0, file))
    reader = child(pruned, delta(9, file[300 * SECTOR : 700 * SECTOR] + sectors(600) * 2), delta(0, bytes(len(file))))
    lender, borrower = (child(blank, delta(at, imported), delta(at, sectors(8))) for at in (400, 3))
    kept = {"reader": reader, "lender": lender, "borrower": borrower}
    roots, store = [volume for each, _ in kept.values() for volume in (each.memory, each.disk)], volumes.store
    with store.collecting():
        collect(volumes, roots, store.digests() - {each.state for each, _ in kept.values()}, dry_run=False)
    return kept


def of_gvisor(volumes, scratch):
    """A first checkpoint, and a child of it in which pages have moved, changed, come twice and gone."""
    config, pages, record = MachineConfig(1, 2, 1), [sectors(PAGE // SECTOR) for _ in range(8)], sectors(16)
    edited = pages[0][:-SECTOR] + sectors(1)
    contents = {
        "template": {checkpoints.PAGES: b"".join(pages), "checkpoint.img": record},
        "step": {checkpoints.PAGES: b"".join([*pages[:2:-1], edited, pages[4]]), "checkpoint.img": record + b"more"},
    }
    kept, memory, last = {}, Volume(memory_size(config, GVISOR)), checkpoints.Checkpoint()
    (parent := scratch / "none").mkdir()
    (parent / checkpoints.PAGES).touch()
    for name, files in contents.items():
        (folder := scratch / name).mkdir()
        for file, data in files.items():
            (folder / file).write_bytes(data)
        with BlobPin(volumes.store) as pin:
            disk, _ = volumes.write(pin, BLANK.disk, [root_image := delta(0, record)])
            stored = checkpoints.store(volumes, pin, folder, memory, parent, last)
        memory, last, parent = stored.memory, stored.checkpoint, folder
        made_by = Compatibility(GVISOR, "20240729.0", "systrap", "x86_64", "none", 0)
        fields = {"machine_config": config, "compatibility": made_by, "state": stored.state}
        manifest = BLANK.model_copy(update=fields | {"memory": memory, "disk": disk})
        kept[f"{name} on gVisor"] = manifest, files | {"disk": applied(bytes(disk.size), root_image)}
    return kept


def main():
    if (target := FOLDER / f"{FORMAT}.tar.xz").exists():
        sys.exit(f"{target} exists. If it was never released, delete it first; if it was, give it another name.")
    with tempfile.TemporaryDirectory() as scratch:
        (store := Store((folder := Path(scratch)) / "store")).open_for_writing()
        snapshots = of_vms(volumes := Volumes(store)) | of_gvisor(volumes, folder)
        asyncio.run(Compressor(store).include_all())
        expected = {name: [manifest.model_dump_json(), hashes(parts)] for name, (manifest, parts) in snapshots.items()}
        (folder / "expected.json").write_text(json.dumps(expected))
        FOLDER.mkdir(exist_ok=True)
        with tarfile.open(target, "w:xz") as tar:
            for name in ("store/blobs", "expected.json"):
                tar.add(folder / name, name, filter=portable)


if __name__ == "__main__":
    main()
