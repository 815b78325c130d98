"""What only a block device can get wrong. test_disk.py has what it shares with FUSE."""

import ctypes
import errno
import fcntl
import os
import signal
import struct
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import numpy as np
import pytest

from storage import linux
from storage.disk.client import DiskServer
from storage.disk.ublk import control
from storage.disk.ublk.control import Control, UblkUnusable, remove_abandoned, require_ublk
from storage.disk.ublk.queue import drop_sys_admin
from storage.disk.ublk.uring import Ring, buffer
from storage.errors import BrokenBlob, StorageError
from storage.maps import Volume
from storage.sectors import SECTOR, Delta
from storage.store import BlobPin, Store
from storage.volumes import Volumes
from tests.servers import wait_for_exit
from tests.storage.helpers import ublk_devices

pytestmark = [pytest.mark.ublk, pytest.mark.conformance, pytest.mark.slow]

SIZE, BLOCK = 1 << 20, 4096
REREAD_PARTITIONS = 0x125F


@pytest.fixture(autouse=True)
def no_device_is_left():
    before = ublk_devices()
    yield
    assert ublk_devices() == before


@pytest.fixture(scope="module")
def volumes(tmp_path_factory):
    (store := Store(tmp_path_factory.mktemp("store"))).open_for_writing()
    return Volumes(store)


@pytest.fixture(scope="module")
def server(volumes, tmp_path_factory):
    with closing(DiskServer(volumes.store, tmp_path_factory.mktemp("run") / "disks")) as server:
        yield server


@pytest.fixture
def disk(server, tmp_path):
    with closing(server.open(SIZE, tmp_path / "upper", "ublk")) as disk:
        yield disk


def stored(volumes, volume, offset, data):
    rows = np.frombuffer(data, np.uint8).reshape(-1, SECTOR)
    return volumes.write(BlobPin(volumes.store), volume, [Delta(offset // SECTOR + np.arange(len(rows)), rows)])[0]


def read(path, offset=0):
    with open(path, "rb", buffering=0) as file:
        return os.pread(file.fileno(), BLOCK, offset)


def wait_until(condition):
    """For what the kernel does in its own time, and announces to no one."""
    give_up = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < give_up
        time.sleep(0.02)


def test_the_host_neither_scans_nor_mounts_what_a_guest_controls(volumes, disk):
    table = bytes(446) + struct.pack("<4xB3xII", 0x83, 8, 64).ljust(64, b"\0") + b"\x55\xaa"
    disk.attach(stored(volumes, Volume(SIZE), 0, table))
    with disk.endpoint.open("rb", buffering=0) as file:
        assert file.read(SECTOR) == table
        with pytest.raises(OSError, match="Invalid argument"):
            fcntl.ioctl(file, REREAD_PARTITIONS)
        with pytest.raises(BlockingIOError):  # As udev asks before it probes.
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    with pytest.raises(OSError, match="busy"):  # As a mount, LVM or RAID claims it.
        os.open(disk.endpoint, os.O_RDONLY | os.O_EXCL)
    assert not list(Path("/sys/class/block").glob(f"{disk.endpoint.name}p*"))


def test_damage_that_only_the_host_read_ahead_into_is_no_fault(volumes, disk):
    volume, before = stored(volumes, Volume(SIZE), 0, b"a" * BLOCK), volumes.store.digests()
    volume = stored(volumes, volume, BLOCK, b"b" * BLOCK)
    [layer] = volumes.store.digests() - before - {volume.root}
    volumes.store.path(layer).unlink()
    disk.attach(volume)
    assert read(disk.endpoint) == b"a" * BLOCK
    disk.check()
    with pytest.raises(OSError, match="Input/output"):
        read(disk.endpoint, BLOCK)
    with pytest.raises(BrokenBlob, match=layer):
        disk.check()


def test_a_device_that_someone_else_removes_is_a_fault(disk):
    control.remove(disk._device._id)
    with pytest.raises(StorageError, match="was removed"):
        wait_until(disk.check)


def test_closing_waits_for_no_one_who_has_the_device_open(server, disk, tmp_path):
    with disk.endpoint.open("r+b", buffering=0) as file:
        file.write(b"x" * SIZE)
        disk.close()
        assert not disk.endpoint.exists()
        with closing(server.open(SIZE, tmp_path / "next", "ublk")) as later:
            with suppress(OSError):
                os.pwrite(file.fileno(), b"y" * BLOCK, 0)
                os.fsync(file)
            disk.close()
            assert read(later.endpoint) == bytes(BLOCK)


def test_closing_ends_after_the_disk_server_is_killed_halfway_through_a_request(volumes, disk):
    disk.attach(volume := stored(volumes, Volume(SIZE), 0, b"c" * BLOCK))
    with (
        ThreadPoolExecutor(1) as pool,
        disk.endpoint.open("r+b", buffering=0) as file,
        volumes.store.path(volume.root).open("rb") as pack,
    ):
        fcntl.fcntl(pack, fcntl.F_SETSIG, signal.SIGURG)  # One that is ignored.
        fcntl.fcntl(pack, fcntl.F_SETLEASE, fcntl.F_WRLCK)  # The disk server must wait to open this file.
        os.pwrite(file.fileno(), b"x" * BLOCK, SIZE - BLOCK)
        reading = pool.submit(os.pread, file.fileno(), BLOCK, 0)
        wait_until(lambda: fcntl.fcntl(pack, fcntl.F_GETLEASE) != fcntl.F_WRLCK)
        disk._process.popen.kill()
        disk._process.popen.wait()
        with pytest.raises(StorageError, match="has stopped"):
            list(disk.changes())
        disk.close()
        with pytest.raises(OSError, match="Input/output"):
            reading.result()


OWNER = """
import pathlib, sys
from storage.disk.client import DiskServer
from storage.store import Store
folder = pathlib.Path(sys.argv[1])
disk = DiskServer(Store(folder), folder / "disks").open(1 << 20, folder / "owned", "ublk")
with disk.endpoint.open("r+b", buffering=0) as file:
    file.write(b"unflushed")
    print(disk.endpoint.name, disk._process.popen.pid, flush=True)
    sys.stdin.read()
"""


@pytest.mark.parametrize("with_disk_server", [False, True])
def test_a_killed_servers_device_is_removed_and_no_other(volumes, disk, tmp_path, with_disk_server):
    others, pipe = ublk_devices(), subprocess.PIPE
    with subprocess.Popen([sys.executable, "-c", OWNER, tmp_path], stdin=pipe, stdout=pipe) as owner:
        name, pid = owner.stdout.readline().decode().split()
        if with_disk_server:
            os.kill(int(pid), signal.SIGKILL)
        owner.kill()
    wait_for_exit([int(pid)])
    if with_disk_server:
        queue = Path("/dev", name.replace("ublkb", "ublkc"))
        wait_until(lambda: opens(queue))
        with closing(DiskServer(volumes.store, tmp_path / "disks")):
            assert not queue.exists()
    assert ublk_devices() == others
    assert read(disk.endpoint) == bytes(BLOCK)


def opens(path):
    with suppress(OSError), path.open("rb", buffering=0):
        return True
    return False


def test_another_programs_device_and_one_that_is_being_added_are_left_alone(monkeypatch):
    with ExitStack() as held:
        commands = Control(held)
        with monkeypatch.context() as patch:
            patch.setattr(control, "_OURS", b"else")
            with commands.adding() as foreign:
                held.callback(commands.remove, foreign)
        with commands.adding() as ours:
            remove_abandoned()
            assert ours.queue_path.exists()
        remove_abandoned()
        assert not ours.queue_path.exists()
        commands.remove(foreign._replace(tag=ours.tag))  # As if its number had been ours before.
        assert foreign.queue_path.exists()


def test_the_kernels_limit_on_devices_is_out_of_the_way_or_named(server, tmp_path):
    most = int(Path("/sys/module/ublk_drv/parameters/ublks_max").read_text())
    with ExitStack() as held:
        commands = Control(held)
        try:  # Older kernels count root's devices too.
            for _ in range(min(most, 256)):
                with commands.adding() as device:
                    held.callback(commands.remove, device)
            server.open(SIZE, tmp_path / "upper", "ublk").close()
        except UblkUnusable as error:
            assert "ublks_max" in str(error)


def forbid_io_uring():
    """For this thread, as Docker's seccomp profile does."""
    load_number, jump_if_equal, give, setup, fail, allow = 0x20, 0x15, 6, 425, 0x5_0000, 0x7FFF_0000
    steps = (load_number, 0, 0, 0), (jump_if_equal, 0, 1, setup), (give, 0, 0, fail | errno.EPERM), (give, 0, 0, allow)
    program = buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    linux.call("prctl", 22, 2, struct.pack("HP", len(steps), ctypes.addressof(program)), 0, 0)


@pytest.mark.parametrize(("restrict", "fix"), [(drop_sys_admin, "as root"), (forbid_io_uring, "io_uring_disabled")])
def test_a_server_that_may_not_use_ublk_is_told_why(restrict, fix):
    with ThreadPoolExecutor(1, initializer=restrict) as throwaway, pytest.raises(UblkUnusable, match=fix):
        throwaway.submit(require_ublk).result()


def test_a_kernel_that_is_out_of_devices_is_named(monkeypatch):
    monkeypatch.setattr(Ring, "submit", lambda *_: None)
    monkeypatch.setattr(Ring, "result", lambda _: -errno.EACCES)
    with pytest.raises(UblkUnusable, match="ublks_max"):
        require_ublk()
