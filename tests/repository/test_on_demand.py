"""A store that reads through its cache from a repository."""

import io
import os
import shutil

import numpy as np
import pytest

from storage.disk.overlay import Overlay
from storage.errors import BrokenBlob, Unavailable
from storage.formats import zfile
from storage.formats.byte_source import File
from storage.formats.lsmt import Layer, squashed
from storage.maps import Volume
from storage.repository import Folder
from storage.repository.blobs import RepositoryBlobs
from storage.sectors import SECTOR, Delta
from storage.stalls import total
from storage.store import BlobPin, Store
from storage.volumes import Volumes
from tests.storage.helpers import applied, contents, random_delta

SIZE = 16 << 20
DATA = np.random.default_rng(0).integers(0, 256, (SIZE // SECTOR, SECTOR), np.uint8)


@pytest.fixture
def remote(tmp_path):
    yield RepositoryBlobs(Folder(tmp_path / "repository"))
    shutil.rmtree(tmp_path)


@pytest.fixture
def host(tmp_path, remote):
    def host(name, limit=None):
        store = Store(tmp_path / name, [remote], limit)
        store.open_for_writing()
        return Volumes(store)

    return host


def written(volumes):
    with BlobPin(volumes.store) as lease:
        volume, _ = volumes.write(lease, Volume(SIZE), [Delta(np.arange(len(DATA)), DATA)])
        return volume, lease.digests[0]


def published(volumes, remote):
    volume, layer = written(volumes)
    for digest in volumes.store.digests():
        volumes.store.use(digest, lambda copy, digest=digest: remote.put(digest, copy, volumes.store.staging))
    return volume, layer


def flip(path, at=0.5):
    data = bytearray(path.read_bytes())
    data[int(len(data) * at)] ^= 1
    path.write_bytes(data)


def fetched(volumes):
    with volumes.store.cache.totals() as totals:
        return totals.fetched


@pytest.mark.parametrize("size", [0, 1, 32768, 100_001])
def test_a_written_zfile_reads_back_and_has_the_flags_that_overlaybd_writes(tmp_path, size):
    data = (os.urandom(40_000) + bytes(size))[:size]
    with (path := tmp_path / "file").open("wb") as file:
        zfile.write(file, [data[:7], data[7:]])
    stored = path.read_bytes()
    assert (stored[32], stored[-512 + 32]) == (27, 22)
    assert zfile.ZFile(File(path)).read(0, size) == data


def test_a_squashed_disk_equals_its_layers(host, tmp_path):
    volumes, rng, model = host("maker"), np.random.default_rng(1), bytes(1 << 20)
    volume = Volume(len(model))
    with BlobPin(volumes.store) as lease:
        for _ in range(5):
            volume, _ = volumes.write(lease, volume, [delta := random_delta(rng, len(model) // SECTOR)])
            model = applied(model, delta)
        zfile.write(file := io.BytesIO(), squashed(volume.size, volumes.deltas(volume)))
        assert contents(volumes, volumes.stack(lease, Volume(volume.size), lease.put([file.getvalue()]))) == model


def test_a_read_fetches_little_and_only_once(host, remote):
    (volume, _), reader = published(host("maker"), remote), host("reader")
    assert (reader.read(volume, 9000, 9008) == DATA[9000:9008]).all()
    assert 0 < (first := fetched(reader)) < SIZE / 10
    reader.read(volume, 9000, 9008)
    assert fetched(reader) == first


def test_a_disk_counts_each_request_for_its_maps_and_layers_as_a_wait_while_it_lasts(host, remote, monkeypatch):
    (volume, _), reader, counted = published(host("maker"), remote), host("reader"), []
    disk, idle = (Overlay(reader, SIZE, reader.store.root / name) for name in ("upper", "idle"))
    disk.attach(volume)

    def watched(method):
        def request(*arguments):
            before = total(disk.stalls.since(0))
            result = method(*arguments)
            counted.append(total(disk.stalls.since(0)) > before)
            return result

        return request

    for name in ("stat", "read"):
        monkeypatch.setattr(Folder, name, watched(getattr(Folder, name)))
    disk.read(1 << 20, 4096)
    assert counted and all(counted)
    waited = disk.stalls.since(0)
    disk.read((1 << 20) + 4096, 4096)
    assert (disk.stalls.since(0), idle.stalls.since(0)) == (waited, [])
    disk.close()
    idle.close()


def test_the_cache_evicts_cold_data_and_never_the_only_copy(host, remote):
    (volume, _), reader = published(host("maker"), remote), host("reader", limit=3 << 20)
    with BlobPin(reader.store) as lease:
        reader.store.mark_evictable(only := lease.put([data := os.urandom(4 << 20)]), set())
    for start in range(0, len(DATA), 512):
        assert (reader.read(volume, start, start + 512) == DATA[start : start + 512]).all()
        before = fetched(reader)
        reader.read(volume, 0, 8)
        assert fetched(reader) == before
        assert reader.store.cache.usage() <= 3 << 20
    assert reader.store.read(only) == data


def test_damage_here_is_read_around_and_repaired(host, remote):
    maker, reader = host("maker"), host("reader")
    volume, layer = published(maker, remote)
    flip(maker.store.path(layer))
    assert contents(maker, volume) == DATA.tobytes()
    maker.store.repair(layer)
    assert (Layer(File(maker.store.path(layer))).read(np.arange(len(DATA))) == DATA).all()

    contents(reader, volume)
    flip(min(reader.store.cache.pieces(layer).iterdir()))
    assert contents(reader, volume) == DATA.tobytes()


def test_damage_there_or_an_outage_is_an_error_and_never_wrong_bytes(host, remote, tmp_path):
    volume, layer = published(host("maker"), remote)
    flip(tmp_path / "repository" / "blobs" / layer)
    with pytest.raises(BrokenBlob, match=f"{layer} fails its checksum"):
        contents(host("reader"), volume)
    shutil.rmtree(tmp_path / "repository")
    (tmp_path / "repository").touch()
    with pytest.raises(Unavailable):
        contents(host("another"), volume)


def test_a_damaged_blob_is_not_published(host, remote):
    store = (maker := host("maker")).store
    flip(store.path(layer := written(maker)[1]))
    with pytest.raises(BrokenBlob):
        store.use(layer, lambda copy: remote.put(layer, copy, store.staging))
    assert remote.stored() == []
