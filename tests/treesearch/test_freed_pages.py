"""Memory that a step has used and freed is no part of its node."""

import os

import pytest

from vmm.memory import zeroing
from vmm.memory.zeroing import LARGEST_MIB, zeroes_freed_pages

MIB = 1 << 20
ALLOCATE = "python3 -c 'print(len(b\"x\" * (200 << 20)))'"


@pytest.fixture
def root(client, tree):
    if client.server()["monitor"] != "qemu":
        pytest.skip("on Firecracker that depends on the release")
    return tree.root


def test_a_process_that_has_ended_leaves_only_the_kernels_records_of_its_pages(root):
    [child] = root.expand([ALLOCATE])
    assert child.observation.stdout == f"{200 * MIB}\n"
    assert child.size.memory < 5 * MIB  # The kernel has 64 bytes for each page, which makes 3.1 MiB.


@pytest.mark.conformance
@pytest.mark.slow
@pytest.mark.skipif(os.environ.get("TREESEARCH_MONITOR") != "firecracker", reason="the test above is for QEMU")
def test_a_firecracker_guest_zeroes_what_it_frees_unless_it_has_a_balloon(tree):
    [child] = tree.root.expand(["dd if=/dev/urandom of=/dev/null bs=8M count=1; cat /sys/bus/virtio/devices/*/device"])
    has_balloon = "0x0005" in child.observation.stdout.split()
    assert child.size.memory > 8 * MIB if has_balloon else child.size.memory < 2 * MIB


@pytest.mark.slow
def test_real_steps_take_little_of_the_disk(server):
    write = 'for i in $(seq 20); do echo "def test_$i(): assert $i + 1 > $i"; done > test_small.py; sync'
    [parent] = server.start(monitor="qemu").tree().root.expand([f"mkdir /w; cd /w; {write}"])
    for step, says in ("cd /w; pytest -q", "20 passed"), (ALLOCATE, str(200 * MIB)):
        before = server.disk_bytes()
        [child] = parent.expand([{"run": step, "timeout": 600}])
        assert says in child.observation.stdout
        assert server.disk_bytes() - before < MIB // 2  # Each takes about half of that.


def test_a_guest_that_the_host_could_not_hold_whole_is_not_made_to_touch_all_its_memory(monkeypatch):
    monkeypatch.setattr(zeroing, "memory_limit", lambda: 64 << 30)
    assert zeroes_freed_pages(LARGEST_MIB) and not zeroes_freed_pages(LARGEST_MIB + 1)
    monkeypatch.setattr(zeroing, "memory_limit", lambda: 2 << 30)
    assert zeroes_freed_pages(1024) and not zeroes_freed_pages(2048)
