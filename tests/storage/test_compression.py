"""Blobs that are compressed in place, under their readers and everything else that changes a store."""

import asyncio
import errno
import hashlib
import io
import os
import shutil
import signal
from contextlib import asynccontextmanager
from pathlib import Path

import numpy as np
import pytest

from storage.collect import collect
from storage.compression import blob, compressor
from storage.compression.compressor import Compressor
from storage.compression.process import CompressingProcess
from storage.concurrency import alongside
from storage.errors import BrokenBlob
from storage.formats import zfile
from storage.formats.lsmt import encode
from storage.maps import Volume
from storage.repository import Folder
from storage.repository.blobs import RepositoryBlobs
from storage.sectors import SECTOR, Delta
from storage.store import BlobPin, Store
from storage.volumes import Volumes
from tests.servers import wait_for_compression
from tests.storage.helpers import contents, disk_usage

DATA = np.random.default_rng(0).integers(0, 4, (2048, SECTOR), np.uint8)
DELTA = Delta(np.arange(len(DATA)), DATA)
LAYER = b"".join(encode(DATA.nbytes, DELTA))


@pytest.fixture
def store(volumes, monkeypatch):
    for name in ("_TICK_SECONDS", "_DELAY_SECONDS", "_FULL_DISK_SECONDS"):
        monkeypatch.setattr(compressor, name, 0.01)
    return volumes.store


def put(store, data=LAYER):
    with BlobPin(store) as pin:
        return pin.put([data])


def written(volumes):
    with BlobPin(volumes.store) as pin:
        return volumes.write(pin, Volume(DATA.nbytes), [DELTA])[0], pin.digests[0]


def compress_all(store):
    asyncio.run(Compressor(store).include_all())


def is_compressed(store, name):
    return store.file(name).stat().st_size < store.size(name) / 2


@asynccontextmanager
async def running(store):
    async with alongside(Compressor(store).run()) as loop:
        await until((store.root / "to-compress").exists)
        yield loop


async def until(condition):
    async with asyncio.timeout(300):
        while not condition():
            await asyncio.sleep(0.01)


def test_readers_survive_the_swap_and_no_count_changes(volumes, store):
    volume, layer = written(volumes)
    other_process = Volumes(Store(store.root))
    before = contents(volumes, volume), contents(other_process, volume), store.size(layer), store.digests()
    compress_all(store)
    assert disk_usage(store) < len(LAYER) / 2
    assert (contents(volumes, volume), contents(other_process, volume), store.size(layer), store.digests()) == before
    assert store.read(layer) == LAYER
    with BlobPin(store) as pin:
        assert (pin.put([LAYER]), pin.new_bytes) == (layer, 0)
    assert contents(other_process, volume) == DATA.tobytes()  # It is plain again.
    compress_all(store)
    assert store.delete(layer) == len(LAYER)


@pytest.mark.parametrize("cached", [False, True])
def test_a_long_read_that_the_swap_cuts_short_starts_again(store, cached):
    digest, reads = put(store), []
    if cached:
        store.mark_evictable(digest, {digest})

    def read(replica):
        reads.append(replica.wrapped)
        first = (plain := replica.plain()).read(0, 1000)
        compress_all(store)
        return first + plain.read(1000, plain.size - 1000)

    assert store.use(digest, read) == LAYER and reads == [False, True]
    with store.cache.totals() as totals:
        assert totals.used == store.cache.usage() and bool(totals.used) == cached


@pytest.mark.parametrize("change", ["delete", "upload", "repack"])
def test_what_happens_to_a_blob_meanwhile_stands(volumes, store, monkeypatch, change):
    (volume, layer), real = written(volumes), blob.compress
    with BlobPin(store) as pin:
        child, _ = volumes.write(pin, volume, [Delta(DELTA.sectors[:1500], DATA[:1500] | 4)])
    expected = contents(volumes, child)

    def compress(name, *files):
        if name == layer and change == "delete":
            store.delete(layer)
        elif name == layer and change == "upload":
            store.mark_evictable(layer, {layer})
        elif name == layer:
            with store.collecting():
                collect(volumes, [child], {layer}, dry_run=False)
        return real(name, *files)

    monkeypatch.setattr(blob, "compress", compress)
    compress_all(store)
    assert store.path(layer).is_symlink() == os.path.lexists(store.path(layer)) == (change == "repack")
    assert is_compressed(store, layer) if change == "upload" else not store.file(layer)
    assert change == "delete" or contents(volumes, child) == expected
    assert not os.listdir(store.staging)


def test_repacking_a_compressed_layer_gives_room_back_at_once(volumes, store):
    volume, layer = written(volumes)
    with BlobPin(store) as pin:
        child, _ = volumes.write(pin, volume, [Delta(DELTA.sectors[:1100], DATA[:1100] | 4)])
    compress_all(store)
    expected, before = contents(volumes, child), disk_usage(store)
    with store.collecting():
        freed, _ = collect(volumes, [child], {layer}, dry_run=False)
    assert disk_usage(store) < before and freed == len(LAYER) - store.size(layer) > len(LAYER) / 2
    assert contents(volumes, child) == expected
    store.verify(layer)


def test_random_linked_damaged_and_third_party_blobs_stay_as_they_are(store, tmp_path):
    os.link(store.path(put(store, b"linked" * 9999)), tmp_path / "the user's cache")
    store.path(damaged := put(store)).write_bytes(LAYER[:-1] + b"?")
    # Not even one of our own compressed files is taken for its contents, when it comes under its own hash.
    zfile.write(file := io.BytesIO(), [LAYER], 3, damaged)
    third_party = put(store, file.getvalue())
    for size in (100_000, 4 << 20):
        put(store, os.urandom(size))
    before = {name: store.path(name).read_bytes() for name in store.digests()}
    compress_all(store)
    assert {name: store.path(name).read_bytes() for name in store.digests()} == before
    assert store.read(third_party) == file.getvalue()
    with pytest.raises(BrokenBlob, match="damaged"):
        store.verify(damaged)


def test_damage_to_a_compressed_blob_is_found_and_repaired(tmp_path):
    remote = RepositoryBlobs(Folder(tmp_path / "repository"))
    (store := Store(tmp_path / "store", [remote])).open_for_writing()
    volume, layer = written(Volumes(store))
    compress_all(store)
    assert store.use(layer, lambda copy: remote.put(layer, copy, store.staging)) < len(LAYER) / 2
    good = store.path(layer).read_bytes()
    for at in (0, 57, 300, 600, len(good) // 2, len(good) - 520, len(good) - 1):
        for damaged in (good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :], good[:at]):
            store.path(layer).write_bytes(damaged)
            with pytest.raises(BrokenBlob, match=layer):
                contents(Volumes(Store(store.root)), volume)
            store.repair(layer)
            assert store.path(layer).read_bytes() == LAYER


def test_a_layer_as_it_was_first_compressed_still_opens(store):
    """overlaybd's own reader has read this file."""
    delta = Delta(np.arange(3, 300, 3), np.arange(99 * SECTOR).astype(np.uint8).reshape(-1, SECTOR))
    digest = hashlib.sha256(b"".join(encode(1 << 20, delta))).hexdigest()
    shutil.copy(Path(__file__).with_name("compressed.zfile"), store.path(digest))
    store.verify(digest)
    assert np.array_equal(store.use_layer(digest, lambda layer: layer.read(delta.sectors)), delta.data)


async def test_a_blob_waits_for_its_pin_and_for_room_and_is_taken_up_after_a_restart(store, monkeypatch):
    asked, real = [], CompressingProcess.compress

    def short_of_room(process, name, *files):
        asked.append(name)
        if len(asked) == 1:
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(process, name, *files)

    monkeypatch.setattr(CompressingProcess, "compress", short_of_room)
    older, pin = put(store, b"from an earlier release" * 999), BlobPin(store)
    async with running(store):
        pinned, other, random = pin.put([LAYER]), put(store, b"other" * 9999), put(store, os.urandom(99999))
        await until(lambda: os.listdir(store.root / "to-compress") == [pinned])
    assert is_compressed(store, other) and not is_compressed(store, pinned)

    (store := Store(store.root)).open_for_writing()
    async with running(store):
        await asyncio.to_thread(wait_for_compression, store.root.parent)
    assert is_compressed(store, pinned) and not is_compressed(store, older)
    assert asked == [other, random, other, pinned]


async def test_a_stop_does_not_wait_for_the_process_and_leaves_nothing(store, monkeypatch):
    processes, real = [], CompressingProcess.compress

    def stopping(process, *arguments):
        if processes:
            process._popen.send_signal(signal.SIGSTOP)
        processes.append(process)
        return real(process, *arguments)

    monkeypatch.setattr(CompressingProcess, "compress", stopping)
    async with running(store):
        put(store, b"first" * 9999)
        layer = put(store)
        await until(lambda: len(processes) == 2)
        assert os.getpriority(os.PRIO_PROCESS, processes[0]._popen.pid) == 10
    assert processes[0]._popen.poll() is not None and not os.listdir(store.staging)
    assert store.path(layer).read_bytes() == LAYER and os.listdir(store.root / "to-compress") == [layer]
