"""What small reads cost, counted at the overlay, which every transport goes through."""

import tracemalloc
from collections import Counter

import numpy as np
import pytest

from storage.disk.overlay import Overlay
from storage.errors import BrokenBlob
from storage.formats import lsmt
from storage.maps import Maps, Volume
from storage.sectors import SECTOR, Delta
from storage.store import BlobPin
from tests.storage.helpers import applied, random_delta

SIZE, BLOCK = 4 << 20, 4096


def stored(volumes, volume, offset, data):
    rows = np.frombuffer(data, np.uint8).reshape(-1, SECTOR)
    return volumes.write(BlobPin(volumes.store), volume, [Delta(offset // SECTOR + np.arange(len(rows)), rows)])[0]


@pytest.fixture
def data():
    return np.random.default_rng(0).bytes(SIZE)


@pytest.fixture
def volume(volumes, data):
    return stored(volumes, Volume(SIZE), 0, data)


@pytest.fixture
def disk(volumes, volume, tmp_path):
    disk = Overlay(volumes, SIZE, tmp_path / "upper")
    disk.attach(volume)
    yield disk
    disk.close()


@pytest.fixture
def work(disk, monkeypatch):
    work, digest, diff = Counter(), lsmt.xxh3_128_digest, Maps.diff
    monkeypatch.setattr(lsmt, "xxh3_128_digest", lambda chunk: work.update(hashed=len(chunk)) or digest(chunk))
    monkeypatch.setattr(Maps, "diff", lambda *arguments: work.update(walks=1) or diff(*arguments))
    return work


@pytest.mark.parametrize("files", [1, 4])
def test_small_reads_hash_each_byte_once_and_seldom_walk_the_map(disk, data, work, files):
    for at in range(0, SIZE // files, BLOCK):
        for offset in range(at, SIZE, SIZE // files):
            assert disk.read(offset, BLOCK) == data[offset : offset + BLOCK]
    assert work == {"hashed": SIZE, "walks": SIZE // (128 << 10)}


def test_a_disk_keeps_little_of_what_it_has_read(disk):
    disk.read(0, BLOCK)
    tracemalloc.start()
    try:
        for offset in range(0, SIZE, 16 * BLOCK):
            disk.read(offset, BLOCK)
        assert tracemalloc.get_traced_memory()[0] < 1 << 20
    finally:
        tracemalloc.stop()


def test_reading_ahead_opens_no_other_layer(volumes, volume, disk, data, monkeypatch):
    disk.attach(stored(volumes, volume, 2 * BLOCK, b"x" * BLOCK))
    used, use_layer = [], volumes.store.use_layer
    monkeypatch.setattr(volumes.store, "use_layer", lambda digest, use: used.append(digest) or use_layer(digest, use))
    assert disk.read(0, BLOCK) + disk.read(BLOCK, BLOCK) == data[: 2 * BLOCK]
    assert len(used) == 1
    assert disk.read(2 * BLOCK, BLOCK) == b"x" * BLOCK


def test_damage_is_a_fault_only_once_it_is_asked_for(volumes, volume, disk, data):
    [digest] = volumes.store.digests() - {volume.root}
    path, damaged = volumes.store.path(digest), 20 * BLOCK
    path.chmod(0o600)
    path.write_bytes(path.read_bytes().replace(data[damaged : damaged + 16], bytes(16)))
    assert disk.read(0, BLOCK) == data[:BLOCK]
    assert not disk.fault
    with pytest.raises(OSError, match="chunk hashes"):
        disk.read(damaged, BLOCK)
    assert isinstance(disk.fault, BrokenBlob)


def test_small_reads_follow_writes_and_other_volumes(volumes, disk):
    rng, volume, base = np.random.default_rng(2), Volume(SIZE), bytes(SIZE)
    for _ in range(8):
        delta = random_delta(rng, 900)
        volume, base = volumes.write(BlobPin(volumes.store), volume, [delta])[0], applied(base, delta)
        disk.attach(volume)
        model = bytearray(base)
        for offset, length in rng.integers(1, (900 * SECTOR, 3 * BLOCK), (100, 2)).tolist():
            if rng.random() < 0.2:
                model[offset : offset + length] = written = rng.bytes(length)
                disk.write(offset, written)
            assert disk.read(offset - 1, length + 9) == model[offset - 1 : offset + length + 8]
    assert disk.read(SIZE - SECTOR, SECTOR) == bytes(SECTOR)


def test_what_was_read_ahead_is_not_served_for_a_bad_request(disk):
    disk.read(0, BLOCK)
    with pytest.raises(OSError, match="outside the disk"):
        disk.read(SECTOR, -2 * SECTOR)
    disk.close()
    with pytest.raises(OSError, match="outside the disk"):
        disk.read(BLOCK, BLOCK)
