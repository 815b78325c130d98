import errno
import os
import select
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import pytest

from storage.disk import client, overlay
from storage.disk.client import DiskServer
from storage.errors import BrokenBlob, StorageError, Unavailable
from storage.maps import Volume
from storage.remote.sources import Peers, Relay
from storage.sectors import SECTOR, Delta
from storage.stalls import total
from storage.store import BlobPin, Store
from tests.storage.helpers import applied, contents, random_delta, ublk_devices

SECTORS = 6000
pytestmark = pytest.mark.skipif(not os.access("/dev/fuse", os.W_OK), reason="this user cannot use FUSE")
UBLK = pytest.mark.ublk, pytest.mark.conformance, pytest.mark.slow


@pytest.fixture(params=["fuse", pytest.param("ublk", marks=UBLK)])
def transport(request):
    return request.param


@pytest.fixture
def server(volumes, tmp_path):
    devices = ublk_devices()
    server = DiskServer(volumes.store, tmp_path / "the mount")
    yield server
    server.close()
    assert not os.path.ismount(tmp_path / "the mount")
    assert ublk_devices() == devices


def test_a_disk_follows_its_model_through_writes_and_seals(volumes, server, tmp_path, transport):
    rng = np.random.default_rng(1)
    volume, model = Volume(SECTORS * SECTOR), bytearray(SECTORS * SECTOR)
    disk = server.open(volume.size, tmp_path / "upper", transport)
    with disk.endpoint.open("r+b", buffering=0) as file:
        for _ in range(6):
            for _ in range(10):
                start, data = int(rng.integers(SECTORS - 99)) * SECTOR, rng.bytes(int(rng.integers(1, 99)) * SECTOR)
                os.pwrite(file.fileno(), data, start)
                model[start : start + len(data)] = data
            assert os.pread(file.fileno(), volume.size, 0) == model
            volume, _ = volumes.write(BlobPin(volumes.store), volume, disk.changes())
            disk.attach(volume)
            assert contents(volumes, volume) == model
            assert not list(disk.changes())


def test_a_disk_shows_the_volume_last_attached_and_changes_only_what_is_written(volumes, server, tmp_path, transport):
    size, rng = 64 * SECTOR, np.random.default_rng(2)
    disk = server.open(size, tmp_path / "upper", transport)
    with disk.endpoint.open("r+b", buffering=0) as file:
        assert os.pread(file.fileno(), size, 0) == bytes(size)
        for _ in range(2):
            delta = Delta(np.arange(64), rng.integers(0, 256, (64, SECTOR), np.uint8))
            os.pwrite(file.fileno(), b"forgotten".ljust(SECTOR), 40 * SECTOR)
            disk.attach(volumes.write(BlobPin(volumes.store), Volume(size), [delta])[0])
            os.pwrite(file.fileno(), b"a" * SECTOR, 3 * SECTOR)  # Its neighbours have not been read.
            model = applied(delta.data.tobytes(), Delta(np.array([3]), np.full((1, SECTOR), ord("a"), np.uint8)))
            assert os.pread(file.fileno(), size, 0) == model
            os.pwrite(file.fileno(), b"b" * SECTOR, 17 * SECTOR)
            [changed] = disk.changes()
            assert (changed.sectors.tolist(), changed.data.tobytes()) == ([3, 17], b"a" * SECTOR + b"b" * SECTOR)


def test_a_disk_is_not_sealed_while_a_write_has_no_room(server, transport):
    disk = server.open(8 * SECTOR, Path("/dev/full"), transport)
    with disk.endpoint.open("r+b", buffering=0) as file, suppress(OSError):  # The page cache may take it.
        file.write(b"x" * SECTOR)
    for _ in range(2):
        with pytest.raises(OSError, match="No space left"):
            list(disk.changes())


def test_writes_that_find_no_room_are_read_back_and_stored_once_there_is_some(volumes, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    disk, model = overlay.Overlay(volumes, 8 * SECTOR, tmp_path / "upper"), bytearray(8 * SECTOR)

    def write(offset, data):
        disk.write(offset, data)
        model[offset : offset + len(data)] = data

    write(0, b"a" * 4 * SECTOR)
    with monkeypatch.context() as full:
        full.setattr(overlay, "write_all", refuse)
        write(SECTOR, b"b" * 5 * SECTOR)
        write(2 * SECTOR, bytes(SECTOR))
        write(5 * SECTOR + 7, b"c" * SECTOR)
        assert disk.read(0, disk.size) == model and disk.read(3 * SECTOR, SECTOR) == b"b" * SECTOR
        with pytest.raises(OSError, match="No space"):
            disk.written()
    assert disk.written().tolist() == [*range(7)] and not disk.backlog_bytes
    assert (tmp_path / "upper").read_bytes() == model[: 7 * SECTOR]
    disk.close()


def test_a_disk_that_failed_a_read_cannot_be_sealed(volumes, server, tmp_path, transport):
    delta = random_delta(np.random.default_rng(3), SECTORS)
    volume, _ = volumes.write(BlobPin(volumes.store), Volume(SECTORS * SECTOR), [delta])
    disk = server.open(volume.size, tmp_path / "upper", transport)
    disk.attach(volume)
    with disk.endpoint.open("rb", buffering=0) as file:
        assert os.pread(file.fileno(), volume.size, 0) == applied(bytes(volume.size), delta)
        [digest] = volumes.store.digests() - {volume.root}
        volumes.store.path(digest).unlink()
        disk.attach(volume)  # What was read before is no longer cached.
        with pytest.raises(OSError, match="Input/output"):
            os.pread(file.fileno(), SECTOR, int(delta.sectors[delta.data.any(axis=1)][0]) * SECTOR)
    with pytest.raises(BrokenBlob, match=digest):
        disk.check()
    with pytest.raises(BrokenBlob, match=digest):
        list(disk.changes())


def test_a_disk_whose_read_is_stalled_says_so_and_holds_up_no_other(volumes, tmp_path):
    asked, healed, relay = threading.Event(), threading.Event(), Relay()

    def silent_peers(*_):
        asked.set()
        healed.wait()
        return []

    relay.serve(silent_peers)
    with closing(DiskServer(Store(volumes.store.root, [Peers(relay)]), tmp_path / "mount")) as server:
        stalled, other = (server.open(SECTOR, tmp_path / name, "fuse") for name in ("stalled", "other"))
        stalled.attach(Volume(SECTOR, "0" * 64))
        with stalled.endpoint.open("rb", buffering=0) as file, ThreadPoolExecutor() as pool:
            try:
                pool.submit(file.read, SECTOR)
                assert asked.wait(60)
                assert 0 < total(stalled.stalls(0)) < total(stalled.stalls(0))
                waiting = pool.submit(list, stalled.changes())
                while not waiting.running():
                    os.sched_yield()
                for _ in range(20):
                    pool.submit(other.attach, Volume(SECTOR)).result(60)
                assert not waiting.done()
                pool.submit(stalled.close).result(60)
                assert other.stalls(time.monotonic()) == []
            finally:
                healed.set()


def test_a_slow_write_to_the_hosts_disk_is_a_stall_and_a_quick_one_is_not(volumes, tmp_path, monkeypatch):
    with closing(overlay.Overlay(volumes, SECTOR, tmp_path / "upper")) as disk:
        monkeypatch.setattr(overlay, "GRACE", 60)
        disk.write(0, b"a" * SECTOR)
        assert disk.stalls.since(0) == []
        monkeypatch.setattr(overlay, "GRACE", 0.01)
        monkeypatch.setattr(overlay, "write_all", lambda *_: time.sleep(0.05))
        disk.write(0, b"b" * SECTOR)
        assert total(disk.stalls.since(0)) >= 0.05


def test_a_server_that_stays_silent_is_killed_and_replaced(server, tmp_path, monkeypatch):
    old = server.open(SECTOR, tmp_path / "old", "fuse")
    old._process.popen.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, old._process.popen.pid, os.WSTOPPED | os.WNOWAIT)
    with monkeypatch.context() as patch, pytest.raises(Unavailable, match="did not answer"):
        patch.setattr(client, "TIMEOUT", 1)
        old.check()
    old._process.popen.wait()
    old.close()
    with server.open(SECTOR, tmp_path / "new", "fuse").endpoint.open("rb", buffering=0) as file:
        assert file.read(SECTOR) == bytes(SECTOR)


def test_a_dead_server_fails_its_disks_and_is_replaced(server, tmp_path, transport):
    old = server.open(SECTOR, tmp_path / "old", transport)
    old._process.popen.kill()
    old._process.popen.wait()
    with pytest.raises(StorageError, match="has stopped"):
        old.check()
    with pytest.raises(StorageError, match="has stopped"):
        list(old.changes())
    old.close()
    with server.open(SECTOR, tmp_path / "new", transport).endpoint.open("rb", buffering=0) as file:
        assert file.read(SECTOR) == bytes(SECTOR)


OWNER = """
import pathlib, sys
from storage.disk.client import DiskServer
from storage.store import Store
folder = pathlib.Path(sys.argv[1])
disk = DiskServer(Store(folder), folder / "disks").open(512, folder / "upper", "fuse")
with disk.endpoint.open("rb"):
    print(flush=True)
    sys.stdin.read()
"""


def test_the_mount_goes_when_its_owner_is_killed(tmp_path):
    command, mountpoint = [sys.executable, "-c", OWNER, tmp_path], str(tmp_path / "disks")
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
        owner.stdout.readline()
        assert mountpoint in Path("/proc/self/mounts").read_text()
        with open("/proc/self/mounts") as changes:
            owner.kill()
            while mountpoint in Path("/proc/self/mounts").read_text():
                assert select.select([], [], [changes], 120)[2], "the mount stays"


def test_a_mount_that_was_left_behind_is_replaced(volumes, server, tmp_path):
    server.open(SECTOR, tmp_path / "old", "fuse")
    pid = server._process.popen.pid
    helpers = [int(each) for file in Path(f"/proc/{pid}/task").glob("*/children") for each in file.read_text().split()]
    for each in (*helpers, pid):
        os.kill(each, signal.SIGKILL)
    server._process.popen.wait()
    assert str(tmp_path) in Path("/proc/self/mounts").read_text()
    with closing(DiskServer(volumes.store, server._mountpoint)) as later:
        disk = later.open(SECTOR, tmp_path / "new", "fuse")
        with disk.endpoint.open("rb", buffering=0) as file:
            assert file.read(SECTOR) == bytes(SECTOR)
