"""Equal sectors are stored once, within a scope, and only if they are equal."""

import struct
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from storage import fingerprints, sharing
from storage.collect import collect
from storage.formats.map_pack import REACH
from storage.maps import Volume
from storage.sectors import SECTOR, Delta, covered
from storage.sharing import Copied
from storage.store import BlobPin

EMPTY = Volume(16 << 20)
COUNT = 2048
SIZE = COUNT * SECTOR


def noise(seed=0, count=COUNT):
    return np.random.default_rng(seed).integers(0, 256, (count, SECTOR), np.uint8)


def write(volumes, data, at=0, scope="tree", pin=None, over=EMPTY, copied=None):
    """The volume, which must read back, and its pin, which is still held."""
    pin = pin or BlobPin(volumes.store, scope=scope)
    volume, changed = volumes.write(pin, over, [Delta(at + np.arange(len(data)), data)], copied)
    assert changed == data.size and np.array_equal(volumes.read(volume, at, at + len(data)), data)
    return volume, pin


def layer_of(pin):
    return pin.digests[0]


@pytest.mark.parametrize(("at", "version"), [(5000, b"tsmap/1"), (3, b"tsmap/2"), (9001, b"tsmap/2")])
def test_a_sibling_borrows_a_layer_and_needs_the_new_format_only_to_displace_it(volumes, at, version):
    _, first = write(volumes, noise(), 5000)
    changed = noise()
    changed[7] = 1
    volume, second = write(volumes, changed, at)
    assert second.new_bytes < SIZE / 20 and layer_of(first) in second.digests
    assert volumes.store.read(volume.root).startswith(version) and volume.displaced == (at != 5000)


def test_a_displaced_pack_is_read_as_the_manual_describes_it(volumes):
    _, pin = write(volumes, data := noise(count=16), 100, scope=None)
    slots = [struct.pack("<iI", displacement - (1 << 30), 1) for displacement in (115, 99, 98)]
    pack = b"tsmap/2\0" + struct.pack("<Q", 1) + bytes.fromhex(layer_of(pin)) + b"".join(slots).ljust(128, b"\0")
    assert np.array_equal(volumes.read(Volume(16 * SECTOR, pin.put([pack])), 0, 3), data[[15, 0, 0]])


@pytest.mark.parametrize(("one", "other"), [("tree", "another"), (None, None), (None, "tree"), ("tree", None)])
def test_what_is_stored_tells_nothing_of_another_scope(volumes, one, other):
    write(volumes, noise(), scope=one)
    assert write(volumes, noise(), 8, scope=other)[1].new_bytes > SIZE


def test_sectors_with_one_fingerprint_are_told_apart_by_their_bytes(volumes, monkeypatch):
    monkeypatch.setattr(fingerprints, "_FACTORS", np.array([1] + [0] * 63))
    write(volumes, noise())
    forged = np.concatenate((noise(), noise()))
    forged[1:COUNT:2, -1] ^= 1
    forged[COUNT + 1 :: 2, -2] ^= 1
    assert SIZE < write(volumes, forged)[1].new_bytes < 1.2 * SIZE


def test_a_copy_within_one_change_is_stored_once_and_a_fill_is_left_to_compression(volumes):
    assert write(volumes, np.concatenate([noise()] * 3))[1].new_bytes < 1.05 * SIZE
    assert not write(volumes, np.ones((COUNT, SECTOR), np.uint8))[0].displaced


def test_a_copy_of_what_was_read_points_into_the_parents_layer_and_outlives_the_rest_of_it(volumes):
    disk, template = write(volumes, noise(count=8 * COUNT), scope=None)
    read = Copied(disk, lambda: covered(np.array([100, 0, 9000]), np.array([COUNT, 200, 9001])))
    memory, pin = write(volumes, noise(), 20_000, copied=read)
    assert pin.new_bytes < SIZE / 20 and pin.digests == [memory.root]
    template.release()
    with volumes.store.collecting():
        assert collect(volumes, [memory], volumes.store.digests(), False)[0] > 6 * SIZE
    assert np.array_equal(volumes.read(memory, 20_000, 20_000 + COUNT), noise())


def test_a_sector_that_is_too_far_for_a_map_is_stored_again(volumes):
    huge = Volume(4 * REACH * SECTOR)
    write(volumes, noise(), REACH, over=huge)
    for at, is_shared in (1, True), (2 * REACH - 1, True), (0, False):
        assert (write(volumes, noise(), at, over=huge)[1].new_bytes < SIZE) == is_shared


def test_a_small_part_of_a_layer_does_not_keep_all_of_it(volumes):
    _, large = write(volumes, noise(count=9 * COUNT))
    assert layer_of(large) not in write(volumes, noise(), 1)[1].digests


def test_a_change_points_into_few_layers(volumes):
    parts = [noise(seed) for seed in range(7)]
    for part in parts:
        write(volumes, part)
    volume, _ = write(volumes, np.concatenate(parts))
    assert len(volumes.maps.get().diff(EMPTY, volume).layers) == sharing._BORROWED_LAYERS + 1


@pytest.mark.parametrize("fate", ["deleted", "damaged", "repacked"])
@pytest.mark.parametrize("when", ["before", "once compared"])
def test_a_layer_that_is_no_longer_whole_is_not_borrowed(volumes, monkeypatch, fate, when):
    first, pin = write(volumes, noise())
    digest, (child, _) = layer_of(pin), write(volumes, noise(1, COUNT - 900), 900, over=first, scope=None)
    pin.release()

    def strike():
        if fate == "damaged":
            with volumes.store.path(digest).open("r+b") as file:
                file.seek(SIZE)
                file.write(b"damage")
        else:
            with volumes.store.collecting():
                assert collect(volumes, [child] if fate == "repacked" else [], {digest}, False)[0]

    if when == "before" or fate == "damaged":
        strike()
    else:
        borrow = BlobPin.borrow
        monkeypatch.setattr(BlobPin, "borrow", lambda *arguments: strike() or borrow(*arguments))
    _, second = write(volumes, noise(), 1)
    assert second.new_bytes > SIZE and digest not in second.digests


@pytest.mark.parametrize("abandoned", [(True, True), (True, False), (False, True)])
@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_a_borrowed_layer_goes_only_if_all_abandon_it(volumes, abandoned, order):
    pins = [write(volumes, noise(), at)[1] for at in (0, 1)]
    kept = {digest for pin, abandon in zip(pins, abandoned, strict=True) if not abandon for digest in pin.digests}
    for which in order:
        pins[which].release(abandoned[which])
    assert volumes.store.digests() == kept


@pytest.mark.parametrize("fails", [False, True])
def test_a_sibling_waits_for_a_layer_that_is_being_written(volumes, monkeypatch, fails):
    first, writing, wanted = BlobPin(volumes.store, scope="tree"), threading.Event(), threading.Event()

    def slow_put(parts):
        writing.set()
        assert wanted.wait(60)
        if fails:
            raise OSError("no room")
        return BlobPin.put(first, parts)

    first.put, matches = slow_put, sharing.Sharing._matches
    monkeypatch.setattr(sharing.Sharing, "_matches", lambda *arguments: wanted.set() or matches(*arguments))
    with ThreadPoolExecutor(1) as pool:
        outcome = pool.submit(write, volumes, noise(), pin=first)
        assert writing.wait(60)
        assert (write(volumes, noise(), 1)[1].new_bytes > SIZE) == fails == bool(outcome.exception())


def test_the_index_keeps_its_limits_and_what_was_last_used(volumes, monkeypatch):
    monkeypatch.setattr(fingerprints, "_LAYERS_PER_SCOPE", 2)
    monkeypatch.setattr(fingerprints, "_INDEX_BYTES", most := 4 * 16 * COUNT)
    stored = [write(volumes, noise(seed), at)[1].new_bytes > SIZE for at, seed in enumerate([0, 1, 0, 2, 0, 1])]
    assert stored == [True, True, False, True, False, True]
    for scope in "abcd":
        write(volumes, noise(), scope=scope)
        assert 0 < volumes.recent.bytes <= most
    assert [len(volumes.recent.of(scope)) for scope in ("tree", *"abcd")] == [0, 0, 1, 1, 1]
