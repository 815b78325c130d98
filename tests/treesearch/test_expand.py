import hashlib
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import treesearch
from tests.witness import LOOK, after, bump, seen_from, started

PANIC = "echo c > /proc/sysrq-trigger"


def test_sixteen_siblings_each_have_the_parents_state_and_their_own(tree):
    parent = started(tree.root)
    children = parent.expand([bump(step) for step in range(1, 17)])
    assert [child.observation.stdout for child in children] == [after(step) for step in range(1, 17)]
    assert {(child.parent, child.depth, child.state) for child in children} == {(parent.id, 2, "ready")}
    looks = dict(tree.batch((child, LOOK) for child in children))
    assert [looks[i].observation.stdout for i in range(16)] == [after(step) for step in range(1, 17)]
    assert seen_from(parent) == after()


def test_a_chain_of_100_stays_right_and_small(tree):
    chain = [started(tree.root)]
    for step in range(1, 101):
        chain += chain[-1].expand([bump(step)])
        assert chain[-1].observation.stdout == after(*range(1, step + 1))
    assert "hot" in {node.timings.start for node in chain}
    for depth in (100, 100, 3, 57):  # The second look at 100 cannot be a hot one.
        assert seen_from(chain[depth]) == after(*range(1, depth + 1))
    assert all(node.expand(["echo x > /f"])[0].size.stored < 1 << 20 for node in (tree.root, chain[100]))


def test_a_small_step_on_a_large_parent_is_small_and_prune_gives_the_bytes_back(server):
    root = server.start().tree().root
    empty = server.stored_bytes()
    hold = "import os, time; held = os.urandom(200 << 20); print(flush=True); time.sleep(9999)"
    [large] = root.expand([f"mkfifo /ready; python3 -c '{hold}' > /ready & read line < /ready"])
    [small] = large.expand(["echo x > /f"])
    assert large.size.memory > 199 << 20
    assert small.size.stored < 1 << 20
    assert server.stored_bytes() - empty == large.size.stored + small.size.stored
    assert large.prune(dry_run=True).bytes_freed == large.size.stored + small.size.stored
    assert large.prune().model_dump() == {"nodes": 2, "bytes_freed": large.size.stored + small.size.stored}
    assert server.stored_bytes() == empty


@pytest.mark.slow
def test_siblings_write_their_own_large_files_to_one_path(server):
    root = server.start().tree().root
    parents = server.blobs()
    write = "yes sibling {} | head -c 20000000 > /big; sync; echo 3 > /proc/sys/vm/drop_caches"
    children = root.expand([write.format(i) for i in range(8)], timeout=600)
    compare = "yes sibling {} | head -c 20000000 | cmp - /big"
    for i, child in enumerate(children):
        own, other = child.expand([compare.format(i), compare.format(i + 1)], timeout=600)
        assert (own.observation.exit_code, other.observation.exit_code) == (0, 1)
    assert all(hashlib.sha256(path.read_bytes()).hexdigest() == name for name, path in parents.items())


def test_a_fork_has_the_right_time_and_its_own_randomness(tree):
    began = time.time()
    [clock] = tree.root.expand([["date", "+%s.%N"]])
    assert began - 1 < float(clock.observation.stdout) < time.time() + 1
    draw = "od -N16 -x /dev/urandom"
    *draws, python = tree.root.expand([draw] * 4 + ["python3 -Sc 'import os; os.getrandom(8, os.GRND_NONBLOCK)'"])
    assert len({child.observation.stdout for child in draws}) == 4
    assert python.observation.exit_code == 0


def test_a_background_server_is_listed_reached_and_killed_in_a_child(tree):
    serve = "import socket; s = socket.create_server(('', 9)); print(flush=True)\nwhile 1: s.accept()[0].send(b'hi')"
    [parent] = tree.root.expand([f'mkfifo /ready; python3 -Sc "{serve}" > /ready & read line < /ready'])
    ask = ["bash", "-c", "head -c 2 < /dev/tcp/127.0.0.1/9"]
    kill = "pkill -9 python3; while pgrep python3; do :; done"
    listed, reached, killed = parent.expand(["pgrep -c python3", ask, kill])
    assert (listed.observation.stdout, reached.observation.stdout) == ("1\n", "hi")
    assert "refused" in killed.expand([ask])[0].observation.stderr


def test_failures_and_timeouts_are_observations(tree):
    failed, slow, raw, options = tree.root.expand(
        [
            "echo no >&2; exit 3",
            {"run": "echo begun; sleep 999", "timeout": 1},
            r"printf 'a\377b'",
            {"run": "cat; pwd; whoami; echo $A", "stdin": "in ", "cwd": "/tmp", "user": "user", "env": {"A": "é"}},
        ]
    )
    assert (failed.observation.exit_code, failed.observation.stderr) == (3, "no\n")
    assert slow.observation.timed_out and slow.state == "ready"
    assert (raw.observation.stdout, raw.observation.stdout_bytes) == ("a\ufffdb", b"a\xffb")
    assert options.observation.stdout == "in /tmp\nuser\né\n"


@pytest.mark.vm_only("Linux's own interfaces")
def test_a_guest_that_dies_fails_only_its_own_item(client, tree):
    running = client.server()["running_vms"]
    with pytest.raises(treesearch.GuestDied) as raised:
        tree.root.expand(["echo 1", PANIC, {"run": "true", "cwd": "/nowhere"}, "echo 4"])
    first, died, refused, last = raised.value.results
    assert (first.observation.stdout, last.observation.stdout) == ("1\n", "4\n")
    assert died is raised.value and isinstance(refused, treesearch.InvalidRequest)
    assert set(tree.root.children()) == {first, last}
    assert client.server()["running_vms"] <= running


def test_a_key_names_one_node(tree):
    action = {"run": "echo once", "key": "k"}
    with ThreadPoolExecutor(3) as pool:
        made = {child for [child] in pool.map(lambda _: tree.root.expand([action]), range(3))}
    assert made == set(tree.root.children()) and len(made) == 1
    with pytest.raises(treesearch.Conflict, match="another action"):
        tree.root.expand([{"run": "echo twice", "key": "k"}])
    with pytest.raises(treesearch.Conflict, match="another action"):
        made.pop().expand([action])


def test_a_warmed_fork_is_used_once(tree):
    parent = started(tree.root)
    parent.read("/log")
    parent.warm()
    steps = [parent.expand([bump(1)])[0] for _ in range(2)]
    assert [(step.timings.start, step.observation.stdout) for step in steps] == [
        ("warmed", after(1)),
        ("cold", after(1)),
    ]


def test_work_queues_under_the_cap_and_long_lists_go_in_waves(server):
    client = server.start(max_vms=2, max_forks=3, max_images=2)
    root, most = client.tree().root, 0
    with ThreadPoolExecutor(1) as pool:
        children = pool.submit(root.expand, [f"echo {i}" for i in range(7)])
        while not children.done():
            most = max(most, client.server()["running_vms"])
    assert [child.observation.stdout for child in children.result()] == [f"{i}\n" for i in range(7)]
    assert most == 2
    boxes = root.branch(2)
    with pytest.raises(treesearch.Busy, match="max_vms"):
        root.branch()
    assert boxes[0].rollback(children.result()[0]).run("echo room").stdout == "room\n"


def test_a_batch_streams_and_can_be_cancelled(tree):
    [other] = tree.root.expand(["true"])
    items = [(tree.root, "sleep 999"), (other, "echo quick"), ("missing", "true")]
    results = tree.batch(items, id="slow-one")
    early = dict([next(results), next(results)])
    assert early[1].parent == other.id and isinstance(early[2], treesearch.NotFound)
    tree.cancel("slow-one")
    [(index, error)] = results
    assert index == 0 and isinstance(error, treesearch.Cancelled)
    assert tree.refresh().spent.nodes == 2
