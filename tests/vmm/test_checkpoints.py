"""How gVisor's checkpoints are stored, on files of pages that the test makes up."""

import os
import random

import msgpack
import numpy as np
import pytest
import zstandard

from storage.errors import BrokenBlob
from storage.maps import Volume
from storage.store import BlobPin, Store
from storage.volumes import Volumes
from vmm.gvisor import checkpoints
from vmm.gvisor.checkpoints import PAGES, Checkpoint, Stored
from vmm.gvisor.pages import _WEIGHTS
from vmm.machine import PAGE, MachineError

SIZE = 4 << 20


class Chain:
    def __init__(self, folder):
        (store := Store(folder / "store")).open_for_writing()
        self.folder, self.volumes, self.pin = folder, Volumes(store), BlobPin(store)
        self.parent, self.last = self.new_folder(), Stored(Checkpoint(), Volume(SIZE), "", 0)
        (self.parent / PAGES).touch()

    def new_folder(self):
        (folder := self.folder / os.urandom(8).hex()).mkdir()
        return folder

    def add(self, pages, small=None):
        """Returns the bytes that changed. The next is stored over what comes back out of the store."""
        child, small = self.new_folder(), small or os.urandom(100)
        (child / PAGES).write_bytes(b"".join(pages))
        (child / "checkpoint.img").write_bytes(small)
        self.last = checkpoints.store(
            self.volumes, self.pin, child, self.last.memory, self.parent, self.last.checkpoint
        )
        self.parent, loaded = self.load(self.last.state)
        assert (self.parent / PAGES).read_bytes() == b"".join(pages)
        assert (self.parent / "checkpoint.img").read_bytes() == small
        assert np.array_equal(loaded.table.fingerprints, self.last.checkpoint.table.fingerprints)
        assert loaded.dictionary == self.last.checkpoint.dictionary
        return self.last.changed_bytes

    def load(self, state):
        with (self.new_folder() / "memory").open("w+b") as file:
            file.truncate(SIZE)
            self.volumes.rebase(file.fileno(), Volume(SIZE), self.last.memory)
            return (folder := self.new_folder()), checkpoints.load(self.volumes, state, file.fileno(), folder)

    def pages_held(self):
        return int(self.volumes.read(self.last.memory, 0, SIZE // 1024).reshape(-1, PAGE).any(axis=1).sum())


@pytest.fixture
def chain(tmp_path):
    return Chain(tmp_path)


def fresh(count):
    return [os.urandom(PAGE) for _ in range(count)]


def edited(page, at):
    return page[:at] + bytes([page[at] ^ 1]) + page[at + 1 :]


def test_only_new_contents_are_stored_wherever_the_pages_have_moved(chain):
    pages = fresh(300)
    assert chain.add(pages + pages[:50]) == 300 * PAGE + 512  # And the dictionary.
    assert chain.add(pages[::-1]) == 0
    assert chain.add(fresh(1) * 3 + pages) == PAGE
    assert chain.add([edited(pages[7], 600), *fresh(1), *pages[:7], *pages[8:]]) == 512 + PAGE
    chain.add(pages[:5])
    assert chain.pages_held() == 5


@pytest.mark.parametrize("colliding", [False, True])
def test_any_run_of_changes_comes_back_whole(chain, monkeypatch, colliding):
    if colliding:  # All but a sector's first word is ignored, so most edits leave the fingerprint as it was.
        monkeypatch.setattr("vmm.gvisor.pages._WEIGHTS", _WEIGHTS * (np.arange(64) == 0))
    choose, pages = random.Random(1), fresh(20)
    for _ in range(25):
        kept = choose.choices(pages, k=choose.randrange(1, 40)) + fresh(choose.randrange(4)) + [bytes(PAGE)]
        pages = [edited(page, choose.randrange(PAGE)) if choose.random() < 0.4 else page for page in kept]
        chain.add(pages)


def test_a_state_like_the_first_takes_little(chain):
    small = os.urandom(100_000)
    chain.add(fresh(1), small)
    chain.add(fresh(1), b"moved" + small)
    assert chain.volumes.store.size(chain.last.state) < 1000
    chain.add(fresh(1), small * 30)


def test_a_guest_that_has_outgrown_its_machine_is_not_stored(chain):
    with pytest.raises(MachineError, match="over the 4 MiB"):
        chain.add(fresh(1) * (SIZE // PAGE + 1))


@pytest.mark.parametrize(
    "change",
    [
        {"files": zstandard.compress(msgpack.packb({"../config.img": b""}))},
        *({"slots": zstandard.compress(each)} for each in (b"~~~~", b"\xff" * 4, b"1", bytes(SIZE))),
        {"format": 2},
    ],
)
def test_a_state_from_an_archive_cannot_name_other_files_or_pages(chain, change):
    chain.add(fresh(1))
    state = msgpack.unpackb(chain.volumes.store.read(chain.last.state))
    chain.load(chain.pin.put([msgpack.packb(state)]))
    with pytest.raises(BrokenBlob, match="not a gVisor checkpoint"):
        chain.load(chain.pin.put([msgpack.packb(state | change)]))
