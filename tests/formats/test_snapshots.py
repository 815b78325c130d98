"""Displaced maps, compressed blobs and gVisor's checkpoints, as a release stored them, are still read rightly."""

import json
import tarfile
import tempfile
from pathlib import Path

import pytest

from storage.maps import Volume
from storage.store import Store
from storage.volumes import Volumes
from tests.formats.make_snapshots import FOLDER, hashes
from tests.storage.helpers import contents
from treesearch.worker import gc
from vmm.compatibility import GVISOR
from vmm.gvisor import checkpoints
from vmm.manifest import FORMAT, Manifest

SAMPLES = sorted(FOLDER.glob("*.tar.xz"))


def as_restored(volumes, manifest):
    parts = {"disk": contents(volumes, manifest.disk)}
    with tempfile.TemporaryFile() as memory, tempfile.TemporaryDirectory() as folder:
        memory.truncate(manifest.memory.size)
        volumes.rebase(memory.fileno(), Volume(manifest.memory.size), manifest.memory)
        if manifest.runtime != GVISOR:
            return parts | {"memory": memory.read(), "state": volumes.store.read(manifest.state)}
        checkpoints.load(volumes, manifest.state, memory.fileno(), Path(folder))
        return parts | {file.name: file.read_bytes() for file in Path(folder).iterdir()}


def test_the_present_format_has_a_sample():
    assert FOLDER / f"{FORMAT}.tar.xz" in SAMPLES, "run `python -m tests.formats.make_snapshots`"


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.name)
def test_snapshots_are_collected_checked_and_restored(sample, tmp_path):
    with tarfile.open(sample) as tar:
        tar.extractall(tmp_path, filter="data")
    expected = json.loads((tmp_path / "expected.json").read_text())
    manifests = {name: Manifest.model_validate_json(stored) for name, (stored, _) in expected.items()}
    (store := Store(tmp_path / "store")).open_for_writing()
    volumes = Volumes(store)
    while manifests:
        with store.collecting():
            gc.sweep(volumes, list(manifests.values()), store.digests(), dry_run=False)
        assert gc.check(volumes, manifests)[2] == {}
        for name, manifest in manifests.items():
            assert hashes(as_restored(volumes, manifest)) == expected[name][1], name
        del manifests[next(iter(manifests))]
