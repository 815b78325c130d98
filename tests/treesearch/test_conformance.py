"""All five verbs through a real server, kept short because Firecracker runs it in an emulated host."""

import os
import time

import pytest

import treesearch
from tests.servers import RUNTIME
from tests.witness import LOOK, after, bump, seen_from, started

pytestmark = pytest.mark.conformance


def test_the_five_verbs_keep_memory_and_disk_through_a_restart(tmp_path):
    with treesearch.local(tmp_path / "data") as client:
        assert os.environ.get("TREESEARCH_MONITOR", "auto") in ("auto", client.server()["monitor"])
        parent = started(client.tree("conformance").root)
        assert client.get_tree("conformance").runtime == RUNTIME
        on_disk = "head -c 300000 /dev/urandom > /big; md5sum /big > /sum; sync; echo 3 > /proc/sys/vm/drop_caches; "
        one, two = parent.expand([on_disk + bump(1), on_disk + bump(2)], timeout=300)
        assert [one.observation.stdout, two.observation.stdout] == [after(1), after(2)]
        assert (one.size.disk if RUNTIME == "vm" else one.size.memory) >= 300000
        assert one.read("/sum") != two.read("/sum")

        [box] = one.branch()
        assert box.run(bump(10)).stdout == after(1, 10)
        checkpoint = box.checkpoint()
        assert box.run(bump(100)).stdout == after(1, 10, 100)
        box.rollback(two)
        assert box.run(f"md5sum --quiet -c /sum; {LOOK}").stdout == after(2)
        box.close()

        assert two.prune().bytes_freed > 300000
        assert one.prune(subtree=False).nodes == 1

    with treesearch.local(tmp_path / "data") as client:
        [last] = client.node(checkpoint.id).expand([f"md5sum --quiet -c /sum; {bump(5)}"])
        assert (last.observation.stdout, last.timings.start) == (after(1, 10, 5), "cold")
        assert seen_from(last) == after(1, 10, 5)
    assert not (tmp_path / "data" / "run").exists()


@pytest.mark.slow
@pytest.mark.waits
@pytest.mark.vm_only("Time")
def test_hot_warmed_and_cold_forks_have_as_long_to_go(client, tree):
    now = "read now _ < /proc/uptime; echo $now"
    # The sleeper notes when it woke and then lets go of a lock, so it does not matter how soon anyone asks.
    sleeper = f"exec 3> /lock; flock 3; (sleep 20; {now}) > /woke 2>&1 &"
    asleep = "until pgrep --exact --runstates S sleep > /dev/null; do :; done"  # Or each fork would set its own timer.
    [parent] = tree.root.expand([f"{now}; {sleeper} {asleep}; {now}"])
    began, captured = map(float, parent.observation.stdout.split())
    parent.warm()
    time.sleep(30)  # The subject of the test: a node is left for longer than its timer has to run.

    forks = [parent.expand([now])[0] for _ in range(3)]
    # Firecracker cannot stop a guest's clock, so the hot VM was given up.
    starts = ["warmed", "cold", "cold"] if client.server()["monitor"] == "firecracker" else ["hot", "warmed", "cold"]
    assert [fork.timings.start for fork in forks] == starts
    for place, woken in tree.batch((fork, "flock /lock cat /woke") for fork in forks):
        resumed, woke = float(forks[place].observation.stdout), float(woken.observation.stdout)
        assert captured <= resumed < captured + 20, starts[place]
        assert began + 20 <= woke < captured + 30, starts[place]
