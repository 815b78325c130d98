"""Compression in a real server, of what real guests stored."""

import os
import signal
from pathlib import Path

import httpx
import pytest

from tests.cluster.harness import descendants, until
from tests.witness import LOOK, after, bump, started


@pytest.mark.slow
def test_steps_shrink_on_disk_and_restore_and_compression_outlasts_a_kill(server):
    client = server.start(hot_memory_mib=0)
    root, empty, on_disk = client.tree().root, server.stored_bytes(), server.disk_bytes()
    parent = started(root)
    [child] = parent.expand([f"{bump(1)}; seq 100000 > /file; sync"])
    stored = parent.size.stored + child.size.stored
    assert server.disk_bytes() - on_disk < stored / 2 and server.stored_bytes() - empty == stored

    def health():
        return httpx.get(f"{client.url}/health").text

    [process] = [pid for pid in descendants(server.process.pid) if b"storage.compression" in command_of(pid)]
    os.kill(process, signal.SIGKILL)
    [other] = parent.expand([LOOK])
    until(lambda: "background" in health(), "/health tells")
    assert server.disk_bytes() - on_disk < (stored + other.size.stored) / 2

    [last] = child.expand([f"echo 3 > /proc/sys/vm/drop_caches; seq 100000 | cmp - /file && {{ {LOOK}; }}"])
    server.kill()
    client = server.start()
    assert last.observation.stdout == after(1)
    stored += other.size.stored + last.size.stored
    assert server.disk_bytes() - on_disk < stored / 2 and client.check().problems == []
    assert client.node(parent.id).prune().bytes_freed == stored and server.disk_bytes() == on_disk


def command_of(pid):
    try:
        return Path(f"/proc/{pid}/cmdline").read_bytes()
    except OSError:
        return b""
