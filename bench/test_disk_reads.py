"""The disk server's CPU time for a volume that is read in order, in small requests and in large ones.

The figure is all the user and system time of the real server's process: its transport, the walk of the map, reading
and checking the layers, any decompression, and the kernel's copying. It leaves out the reader, which stands for
the monitor. As under Firecracker, each request waits for the one before it.
"""

import os
import struct
import time
from contextlib import closing, contextmanager
from statistics import median

import numpy as np
import pytest

from storage.compression.blob import compress
from storage.disk.client import DiskServer
from storage.maps import Volume
from storage.sectors import SECTOR, Delta
from storage.store import BlobPin, Store
from storage.volumes import Volumes

MIB = 8
SMALL, LARGE = 4 << 10, 128 << 10
GOAL = 4


@contextmanager
def nbd(endpoint):
    with endpoint.makefile("rb") as stream:
        stream.read(18)
        endpoint.sendall(struct.pack(">I8sIIIH", 3, b"IHAVEOPT", 7, 6, 0, 0))  # Go, to the export with no name.
        while (reply := struct.unpack(">12xII", stream.read(20)))[0] != 1:
            stream.read(reply[1])

        def read(offset, length):
            endpoint.sendall(struct.pack(">I12xQI", 0x25609513, offset, length))
            return stream.read(16 + length)[16:]

        yield read


@contextmanager
def fuse(endpoint):
    with endpoint.open("rb", buffering=0) as file:
        yield lambda offset, length: os.pread(file.fileno(), length, offset)


def cpu_ms(pid):
    return time.clock_gettime(~pid << 3 | 2) * 1000  # The clock that clock_getcpuclockid(3) gives.


def compress_in_place(path):
    with path.open("rb") as source, (smaller := path.with_suffix(".zfile")).open("wb") as target:
        assert compress(path.name, source.fileno(), target.fileno())
    smaller.replace(path)


@pytest.mark.parametrize("form", ["plain", "compressed"])
@pytest.mark.parametrize("connect", [nbd, fuse])
def test_small_reads_cost_little_more(benchmark, tmp_path, connect, form):
    if connect is fuse and not os.access("/dev/fuse", os.R_OK | os.W_OK):
        pytest.skip("/dev/fuse cannot be opened")
    data = np.random.default_rng(0).integers(0, 16, (MIB << 11, SECTOR), np.uint8)  # It compresses to about half.
    expected, store, taken = data.tobytes(), Store(tmp_path / "store"), {SMALL: [], LARGE: []}
    store.open_for_writing()
    with BlobPin(store) as pin, closing(DiskServer(store, tmp_path / "disks")) as server:
        volume, _ = Volumes(store).write(pin, Volume(data.size), [Delta(np.arange(len(data)), data)])
        if form == "compressed":
            compress_in_place(max(map(store.path, store.digests()), key=os.path.getsize))
        disk = server.open(volume.size, tmp_path / "upper", connect.__name__)
        pid = server._process.popen.pid

        def read_in_turns():
            for length, samples in taken.items():
                disk.attach(volume)
                began = cpu_ms(pid)
                parts = [read(offset, length) for offset in range(0, volume.size, length)]
                samples.append((cpu_ms(pid) - began) / MIB)
                assert b"".join(parts) == expected

        with closing(disk), connect(disk.endpoint) as read:
            benchmark.pedantic(read_in_turns, rounds=7)
    small, large = median(taken[SMALL]), median(taken[LARGE])
    benchmark.extra_info.update(small_ms_a_mib=round(small, 2), large_ms_a_mib=round(large, 2))
    assert small <= GOAL * large, f"{small / large:.2f}"
