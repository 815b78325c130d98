"""Maps, re-basing and collection, held against plain bytearrays."""

import numpy as np
import pytest

from storage.collect import collect
from storage.errors import BrokenBlob
from storage.maps import Volume
from storage.sectors import SECTOR, Delta, file_deltas
from storage.store import BlobPin, Store
from storage.volumes import Volumes
from tests.storage.helpers import applied, contents, disk_usage, random_delta


@pytest.fixture(autouse=True)
def eager_sharing(monkeypatch):
    """So that volumes of a few sectors share them too."""
    for name, value in ("_WORTH_A_SEARCH", 2), ("_WORTH_A_LAYER", 1), ("_MIN_SHARE", 0):
        monkeypatch.setattr(f"storage.sharing.{name}", value)


def write(volumes, volume, *deltas, scope=None):
    with BlobPin(volumes.store, scope=scope) as pin:
        return volumes.write(pin, volume, deltas)[0]


def grow(volumes, rng, models, count):
    for _ in range(count):
        parent = list(models)[rng.integers(len(models))]
        delta = random_delta(rng, parent.size // SECTOR)
        if rng.random() < 0.6:  # Much of it is in some other volume already, at the same place or another.
            other = np.frombuffer(list(models.values())[-1], np.uint8).reshape(-1, SECTOR)
            copied = rng.random(len(delta.sectors)) < rng.choice([0.5, 1])
            delta.data[copied] = other[(delta.sectors[copied] + rng.choice([0, 1, -16, 301])) % len(other)]
        cut = rng.integers(len(delta.sectors) + 1)
        halves = Delta(delta.sectors[:cut], delta.data[:cut]), Delta(delta.sectors[cut:], delta.data[cut:])
        models[write(volumes, parent, *halves, scope="tree")] = applied(models[parent], delta)
    return models


def random_tree(volumes, rng, count):
    size = int(rng.choice([5, 256, 1000, 5000])) * SECTOR
    return grow(volumes, rng, {Volume(size): bytearray(size)}, count)


def sweep(volumes, roots, dry_run=False):
    with volumes.store.collecting():
        return collect(volumes, roots, volumes.store.digests(), dry_run)[0]


def noise(sectors, seed=0):
    return Delta(np.array(sectors), np.random.default_rng(seed).integers(1, 256, (len(sectors), SECTOR), np.uint8))


@pytest.mark.parametrize("seed", range(12))
def test_every_volume_reads_as_its_model(volumes, seed):
    rng = np.random.default_rng(seed)
    models = random_tree(volumes, rng, 20)
    assert any(volume.displaced for volume in models)
    for reader in (volumes, Volumes(Store(volumes.store.root))):
        for volume, model in models.items():
            start, end = sorted(rng.integers(volume.size // SECTOR + 1, size=2).tolist())
            assert contents(reader, volume) == model
            assert reader.read(volume, start, end).tobytes() == model[start * SECTOR : end * SECTOR]
    sectors = np.unique(rng.integers(volume.size // SECTOR, size=20))
    found = volumes.maps.get().locate(volume, sectors)
    for sector, owner, moved in zip(sectors, found.owners, found.displacements, strict=True):
        held = volumes._from_layer(found.layers[owner], np.array([sector + moved]))
        assert held.tobytes() == model[sector * SECTOR :][:SECTOR]


@pytest.mark.parametrize("seed", range(12))
def test_a_file_is_rebased_between_any_two_volumes(volumes, tmp_path, seed):
    rng = np.random.default_rng(seed)
    models = random_tree(volumes, rng, 15)
    current = next(iter(models))
    with (tmp_path / "image").open("w+b") as image:
        image.truncate(current.size)
        for choice in rng.integers(len(models), size=30):
            volumes.rebase(image.fileno(), current, current := list(models)[choice])
            assert (tmp_path / "image").read_bytes() == models[current]
    assert contents(volumes, write(volumes, Volume(current.size), *file_deltas(tmp_path / "image"))) == models[current]


@pytest.mark.parametrize("seed", range(12))
def test_collection_keeps_all_that_is_live_and_counts_what_it_frees(volumes, seed):
    rng = np.random.default_rng(seed)
    models = random_tree(volumes, rng, 10)
    other_process = Volumes(Store(volumes.store.root))
    for _ in range(4):
        grow(volumes, rng, models, 6)
        models = {volume: model for i, (volume, model) in enumerate(models.items()) if i % 3 == 0 or rng.random() < 0.3}
        before, foretold = disk_usage(volumes.store), sweep(volumes, models, dry_run=True)
        assert sweep(volumes, models) == foretold == before - disk_usage(volumes.store)
        for volume, model in models.items():
            assert contents(other_process, volume) == model
        for digest in volumes.store.digests():
            volumes.store.verify(digest)
    sweep(volumes, [])
    assert not list(volumes.store.path("").iterdir())


def test_a_mostly_dead_layer_is_repacked_and_can_come_back_whole(volumes):
    empty, big, cover = Volume(4 << 20), noise(range(4000)), noise(range(10, 4000), seed=1)
    parent = write(volumes, empty, big)
    child = write(volumes, parent, cover)
    assert sweep(volumes, [child]) > 3900 * SECTOR
    assert contents(volumes, child) == applied(applied(bytes(empty.size), big), cover)
    assert write(volumes, empty, big) == parent
    assert contents(volumes, parent) == applied(bytes(empty.size), big)
    assert sweep(volumes, [parent, child]) == 0


def test_a_lease_outlasts_a_collection_that_it_overlaps(volumes):
    early = BlobPin(volumes.store)
    first, _ = volumes.write(early, Volume(1 << 20), [noise([1])])
    with volumes.store.collecting():
        early.release()
        second = write(volumes, Volume(1 << 20), noise([2]))
        assert collect(volumes, [], volumes.store.digests(), dry_run=False) == (0, set())
    assert contents(volumes, first) != contents(volumes, second)
    assert sweep(volumes, []) > 0


def test_a_change_to_zeros_takes_no_layer_and_leaves_a_hole(volumes, tmp_path):
    full = write(volumes, Volume(4096 * SECTOR), delta := noise(np.arange(4096)))
    with BlobPin(volumes.store) as pin:
        freed, changed = volumes.write(pin, full, [Delta(delta.sectors, np.zeros_like(delta.data))])
        assert (pin.digests, changed) == ([freed.root], full.size)
    with (image := tmp_path / "image").open("w+b", buffering=0) as file:
        file.write(delta.data.tobytes())
        volumes.rebase(file.fileno(), full, freed)
    assert image.read_bytes() == bytes(full.size) and image.stat().st_blocks < 64


def test_a_map_does_not_grow_with_depth(volumes):
    volume, sizes = Volume(512 << 20), []
    for depth in range(300):
        volume = write(volumes, volume, noise([5, 70_000, 900_000 + depth], seed=depth))
        sizes.append(volumes.store.size(volume.root))
    assert max(sizes[-20:]) < 2 * sizes[0] < 4096


def test_an_error_names_the_broken_layer(volumes):
    volume = write(volumes, Volume(1 << 20), noise([7]))
    [digest] = volumes.store.digests() - {volume.root}
    contents(volumes, volume)
    with volumes.store.path(digest).open("r+b") as file:
        file.seek(4100)
        file.write(b"\0")
    with pytest.raises(BrokenBlob, match=f"{digest} is damaged"):
        contents(volumes, volume)
    volumes.store.delete(digest)
    with pytest.raises(BrokenBlob, match=f"{digest} is missing"):
        contents(volumes, volume)


@pytest.mark.parametrize(("limit", "most"), [("_CACHE_BYTES", 4096), ("_MAX_DIGESTS", 8)])
def test_the_cache_of_maps_keeps_its_limits_and_its_answers(volumes, monkeypatch, limit, most):
    monkeypatch.setattr(f"storage.maps.{limit}", most)
    size = 5000 * SECTOR
    for volume, model in grow(volumes, np.random.default_rng(0), {Volume(size): bytearray(size)}, 30).items():
        assert contents(volumes, volume) == model
        maps = volumes.maps.get()
        assert maps.cached_bytes == sum(pack.nbytes for pack in maps._packs.values())
        assert (maps.cached_bytes if limit == "_CACHE_BYTES" else maps.numbered) <= most
