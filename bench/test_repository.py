"""What loading on demand saves, against a real S3 server on loopback. BENCH_SCALE=0.05 tries it at a small size."""

import os
import random
import shutil
import time
from statistics import median

import pytest

from storage.cache import BlobCache
from tests.repository.conftest import s3  # noqa: F401
from tests.servers import Server

SCALE = float(os.environ.get("BENCH_SCALE", "1"))
MIB = 1 << 20
SAMPLE = "dd if=/data bs=1M count=4 iflag=direct status=none | md5sum"

pytestmark = pytest.mark.timeout(7200)


def fill(node, mib):
    """A child with that much on its disk that neither compresses nor lingers in its memory."""
    block = "import os, sys; block = os.urandom(1 << 20); [sys.stdout.buffer.write(block) for _ in range({})]"
    # A random MiB repeats too far apart for ZFile's blocks to notice, and the emulated guest makes it only once.
    line = f"python3 -c '{block.format(mib)}' | dd of=/data bs=1M iflag=fullblock oflag=direct conv=fsync && {SAMPLE}"
    [child] = node.expand([line], timeout=3600)
    assert child.observation.exit_code == 0, child.observation
    return child.wait_uploaded(3600)


def test_first_command_in_a_large_image(benchmark, s3, tmp_path):  # noqa: F811
    settings, mib = s3.settings(), int(2048 * SCALE)
    with Server(tmp_path / "maker") as maker:
        client = maker.start(**settings)
        node = fill(client.tree("large").root, mib)
        stored = client.server()["uploaded_bytes"]
    with Server(tmp_path / "empty") as server:
        # A new data directory gets the base template's layers from the user's cache. Uploading a tree on it moves
        # them to the layer cache, which is then emptied, so that they too must be fetched.
        server.start(**settings).tree().root.wait_uploaded(3600)
        server.stop()
        for path in (server.data_dir / "store" / "cache").iterdir():
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        client = server.start(**settings)
        client.tree("large")
        [child] = benchmark.pedantic(client.node(node.id).expand, [["ls /"]], rounds=1)
        fetched = client.server()["fetched_bytes"]
    assert "data" in child.observation.stdout
    benchmark.extra_info.update(
        image_mib=mib, stored_mib=stored // MIB, fetched_mib=fetched // MIB, share=round(fetched / (mib * MIB), 4)
    )
    assert SCALE < 1 or fetched < mib * MIB / 10


def test_trees_ten_times_the_cache(benchmark, s3, server):  # noqa: F811
    cache_mib = int(256 * SCALE)
    client = server.start(**s3.settings(), layer_cache_mib=cache_mib, hot_memory_mib=0)
    nodes = [fill(client.tree().root, cache_mib) for _ in range(10)]
    before, seconds, held = client.server(), [], []

    def visit():
        for node in random.Random(0).sample(nodes * 2, 20):
            began = time.perf_counter()
            [child] = node.expand([SAMPLE], timeout=600)
            seconds.append(time.perf_counter() - began)
            assert child.observation.stdout == node.observation.stdout
            child.wait_uploaded()
            held.append(server.stored_bytes() + BlobCache(server.data_dir / "store", None).usage())

    benchmark.pedantic(visit, rounds=1)
    benchmark.extra_info.update(
        cache_mib=cache_mib,
        stored_mib=before["uploaded_bytes"] // MIB,
        most_held_mib=round(max(held) / MIB, 1),
        fetched_mib=(client.server()["fetched_bytes"] - before["fetched_bytes"]) // MIB,
        median_step_s=round(median(seconds), 3),
        slowest_step_s=round(max(seconds), 3),
    )
    assert before["uploaded_bytes"] >= 10 * cache_mib * MIB
    assert max(held) <= (cache_mib + 1) * MIB
