"""An API server and its hosts, on a real Ray cluster. Each test leaves hosts `a` and `b` alive."""

import json
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

import treesearch
from tests import witness
from tests.api.e2b.conftest import variables
from tests.cluster.harness import ClusterHarness, descendants, until
from tests.servers import Server, cli, keeps_hot_vms, wait_for_compression
from treesearch.algorithms import Score, Search, beam

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def harness():
    with ClusterHarness() as harness:
        harness.settings["s3_endpoint"] = harness.line.endpoint
        harness.add("a")
        harness.add("b")
        harness.start()
        yield harness


@pytest.fixture
def client(harness):
    harness.line.allowance = float("inf")
    harness.only("a", "b")
    return harness.client


def traffic(harness, name):
    return harness.host(name).status


def bytes_in_pieces(harness, name):
    """Of large layers. A node's page cache is stored as references to the template's disk, which comes so."""
    return sum(piece.stat().st_size for piece in (harness.folder / name / "host/store/cache").glob("*/*"))


def test_a_node_made_on_one_host_is_expanded_on_another_with_its_process_alive(harness, tree):
    harness.only("a")
    [made] = witness.started(tree.root).expand([witness.bump(2) + "; head -c 300000 /dev/urandom > /big; sync"])
    assert made.uploaded and made.refresh().uploaded
    harness.only("b")
    tree.root.expand(["true"])
    served, fetched = traffic(harness, "a").served_bytes, traffic(harness, "b").fetched_bytes
    pieces = bytes_in_pieces(harness, "b")

    [child] = made.expand([witness.bump(3)])

    assert (child.observation.stdout, child.timings.start) == (witness.after(2, 3), "cold")
    moved = traffic(harness, "b").fetched_bytes - fetched
    assert (pieces := bytes_in_pieces(harness, "b") - pieces) < 2 << 20, "little of the template's disk"
    assert 0 < moved - pieces <= sum(node.size.stored for node in made.path()[1:]), "only the layers that it lacked"
    assert traffic(harness, "a").served_bytes - served == moved, "all from the peer"
    made.expand(["true"])
    assert traffic(harness, "b").fetched_bytes - fetched < moved + 400_000, "and only once"
    [read] = made.expand(["echo 3 > /proc/sys/vm/drop_caches; cat /big | wc -c"])
    assert read.observation.stdout == "300000\n"


def test_a_tree_on_gvisor_goes_from_host_to_host(harness, client):
    harness.only("a")
    [made] = witness.started(client.tree(runtime="gvisor").root).expand([witness.bump(2)])
    harness.only("b")
    [child] = made.expand([f"dmesg | grep -q gVisor && {{ {witness.bump(3)}; }}"])
    assert (child.observation.stdout, child.timings.start, child.uploaded) == (witness.after(2, 3), "cold", True)
    assert client.tree(runtime="gvisor", on_log=pytest.fail).runtime == "gvisor", "all hosts share the form"


def test_a_projects_quota_of_vms_holds_over_all_hosts(client, tree):
    client.create_project("one-vm", max_vms=1)
    with treesearch.Client(client.url, client.create_key("one-vm").key) as member:
        with pytest.raises(treesearch.NotFound):
            member.node(tree.root.id)
        children = member.tree().root.expand(["date +%s.%N; sleep 1; date +%s.%N"] * 2)
    first, second = sorted([*map(float, child.observation.stdout.split())] for child in children)
    assert first[1] < second[0] and all(child.uploaded for child in children)
    client.delete_project("one-vm", force=True)


def test_work_stays_where_its_parent_is_hot_and_spills_when_that_host_is_busy(harness, tree):
    node = witness.started(tree.root)
    for _ in range(3):
        [node] = node.expand([witness.bump(1)])
        assert node.timings.start == "hot" or not keeps_hot_vms(harness.client)
    before = [traffic(harness, name).uploaded_bytes for name in "ab"]
    children = node.expand([witness.bump(step) for step in range(4)])
    assert [child.observation.stdout for child in children] == [witness.after(1, 1, 1, step) for step in range(4)]
    assert all(traffic(harness, name).uploaded_bytes > was for name, was in zip("ab", before, strict=True))


def test_a_drained_host_gives_up_its_sandboxes_and_a_paused_one_resumes_anywhere(harness, tree):
    harness.only("a")
    running, paused = witness.started(tree.root).branch(2)
    with running, paused:
        running.run(witness.bump(1), key="once")
        paused.run(witness.bump(2))
        assert harness.host("a").sandboxes == 2
        assert harness.client.node(paused.pause().node).uploaded
        harness.client.undrain("b")
        assert cli("drain", "a", client=harness.client).returncode == 0
        assert (harness.host("a").state, traffic(harness, "a").running_vms) == ("drained", 0)
        until(lambda: harness.host("b").sandboxes == 1, "the running one runs on, unasked")

        assert running.run(witness.bump(1), key="once").stdout == witness.after(1)
        assert running.run(witness.bump(5)).stdout == witness.after(1, 5)
        assert paused.resume().run(witness.bump(6)).stdout == witness.after(2, 6)
        assert (harness.host("a").sandboxes, harness.host("b").sandboxes, running.refresh().recovered) == (0, 2, False)
        assert running.rollback(paused.checkpoint()).run(witness.LOOK).stdout == witness.after(2, 6)


def test_a_swapped_sandbox_outlasts_a_drain_and_a_collection(harness, client):
    harness.only("a")
    client.create_project("swapping", max_vms=1)
    with treesearch.Client(client.url, client.create_key("swapping").key) as member:
        [box] = (start := witness.started(member.tree().root)).branch()
        box.run(witness.bump(1), key="once")
        assert start.grade("true").reward == 1
        harness.only("b")
        harness.await_state("a", "drained")
        client.gc()
        assert box.run(witness.bump(1), key="once").stdout == witness.after(1)
        assert box.run(witness.bump(2)).stdout == witness.after(1, 2)
        assert box.checkpoint().uploaded and not client.check().problems
    client.delete_project("swapping", force=True)


SERVE = """
import sys
from e2b import Sandbox

box = Sandbox.create(timeout=3600)
box.files.write("/tmp/who", sys.argv[1] * 500_000)
serving = box.commands.run("cd /tmp; python3 -u -m http.server 8000", background=True, timeout=0)
assert "Serving" in next(iter(serving))[0]
serving.disconnect()
print(box.sandbox_id)
"""


def test_streams_and_the_proxy_reach_the_host_that_has_the_sandbox(harness, client):
    env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")} | variables(client)
    boxes = {}
    for name in "ab":
        harness.only(name)
        # In a process of its own, since the SDK's threads stay in the namespace where it was first used.
        boxes[name] = subprocess.check_output([sys.executable, "-c", SERVE, name], env=env, text=True).strip()
    harness.await_state("a", "drained")  # So its server goes on, on another host.
    for name, box in boxes.items():
        reply = httpx.get(f"{client.url}/who", headers={"Host": f"8000-{box}.localhost"}, timeout=120)
        assert reply.text == name * 500_000
        client.sandbox(box).close()
    nodes = httpx.get(f"{client.url}/nodes", headers={"X-API-Key": client.api_key}).json()
    assert {"standby", "ready"} <= {node["status"] for node in nodes}


def test_a_search_finishes_correctly_though_a_host_joins_and_dies_under_it(harness, client, tree):
    harness.add("doomed", cpus=4)
    harness.only("doomed")
    start = witness.started(tree.root)
    [box] = start.branch()
    box.run(witness.bump(7))
    kept = box.checkpoint()
    box.run(witness.bump(8))
    second_level = threading.Event()

    def scorer(node):
        steps = [each.metadata["step"] for each in node.path()[2:]]
        assert node.observation.stdout == witness.after(*steps) and node.uploaded
        return Score(sum(steps), terminal=len(steps) == 3)

    def policy(node, index):
        if slow := node.parent == start.id:
            second_level.set()
        return {"run": f"sleep {4 * slow}; {witness.bump(index)}", "metadata": {"step": index}}

    with ThreadPoolExecutor() as pool:
        search = Search(tree, policy, scorer, start=start)
        outcome = pool.submit(beam, search, 2, branching=3, prune=False)
        assert second_level.wait(300)
        until(lambda: traffic(harness, "doomed").running_vms > 1, "steps are in flight beside the sandbox")
        harness.kill("doomed")
        harness.only("a", "b")

    assert (outcome.result().best.reward, outcome.result().faults) == (6, [])
    assert tree.refresh().spent.nodes == 2 + 3 + 6 + 6, "each step made one node"
    until(lambda: box.refresh().recovered, "the sandbox says that it was lost")
    with box:
        assert (box.node, box.resume().run(witness.LOOK).stdout) == (kept.id, witness.after(7))
    assert harness.host("doomed").state == "down"
    assert all(witness.seen_from(node) == node.observation.stdout for node in start.children() if node != kept)


def test_a_node_that_did_not_wait_for_its_upload_can_be_lost_and_says_so(harness, client, tree):
    safe = witness.started(tree.root)
    harness.add("hasty")
    harness.only("hasty")
    safe.expand(["true"])
    harness.line.allowance = -1
    action = {"run": witness.bump(1), "wait_for_upload": False, "key": "hasty"}
    [hasty] = safe.expand([action])
    [below] = hasty.expand([{"run": "true", "wait_for_upload": False}])
    assert not hasty.uploaded
    with pytest.raises(treesearch.Unreachable):
        safe.expand(["true"])
    harness.kill("hasty")
    harness.line.allowance = float("inf")
    harness.only("a", "b")

    until(lambda: hasty.refresh().state == "lost", "the node says that it was lost")
    assert (below.refresh().state, safe.refresh().state) == ("lost", "ready")
    with pytest.raises(treesearch.NodeLost):
        below.expand(["true"])
    [again] = safe.expand([action])
    assert (again.observation.stdout, again.wait_uploaded().state) == (witness.after(1), "ready")
    assert not client.check().problems


def test_a_shared_layer_outlasts_an_abandoned_borrower_its_lender_and_its_host(harness, client, tree):
    harness.only("a")
    tree.root.expand(["true"])
    make = "seq 200000 > /numbers"
    harness.line.allowance = -1
    [lender] = tree.root.expand([{"run": make, "wait_for_upload": False}])
    with pytest.raises(treesearch.Unreachable):
        tree.root.expand([make])
    harness.line.allowance = float("inf")
    [borrower] = tree.root.expand([make])
    assert borrower.size.stored < lender.size.stored - 1_000_000
    lender.prune(purge=True)
    client.gc()
    harness.only("b")
    until(lambda: harness.host("a").state == "drained", "nothing is left for it to send")
    assert borrower.read("/numbers").split() == [b"%d" % number for number in range(1, 200001)]


def test_a_step_whose_host_dies_during_its_upload_runs_again(harness, client, tree):
    parent = witness.started(tree.root)
    harness.add("sender")
    harness.only("sender")
    parent.expand(["true"])
    harness.line.cut.clear()
    harness.line.allowance = 1_000_000  # Enough for the claim, and not for the layers.
    with ThreadPoolExecutor() as pool:
        step = pool.submit(parent.expand, [f"head -c 3000000 /dev/urandom > /big; {witness.bump(1)}"])
        assert harness.line.cut.wait(300)
        harness.kill("sender")
        harness.line.allowance = float("inf")
        harness.only("a", "b")
    [child] = step.result()
    assert (child.uploaded, witness.seen_from(child), len(parent.children())) == (True, witness.after(1), 2)


def test_a_checkpoint_that_an_outage_refuses_is_part_of_the_next(harness, client, tree):
    harness.only("a")
    [box] = witness.started(tree.root).branch()
    with box:
        box.run(witness.bump(1) + "; sync")
        harness.line.allowance = -1
        with pytest.raises(treesearch.Unreachable):
            box.checkpoint()
        harness.line.allowance = float("inf")
        box.run(witness.bump(2))
        node = box.checkpoint()
    # A server that has nothing but the repository can tell that all of it is there.
    with Server(harness.folder / "alone") as alone:
        elsewhere = alone.start(**{name: value for name, value in harness.settings.items() if name != "ray"})
        assert witness.seen_from(elsewhere.get_tree(tree.name).node(node.id)) == witness.after(1, 2)


def test_a_restarted_api_server_finds_its_workers_and_ray_restarts_a_dead_one(harness, client, tree):
    node = witness.started(tree.root)
    [box] = tree.root.branch()
    pids = [traffic(harness, name).pid for name in "ab"]
    harness.add("silent")
    harness.await_state("silent", "ready")

    harness.server.kill()
    harness.kill("silent")  # Ray lists it for a while yet, as one that may have a copy of any blob.
    (damaged := harness.server.data_dir / "store" / "blobs" / ("0" * 64)).write_text("It must not stop the start.")
    client = harness.start()
    damaged.unlink(missing_ok=True)

    assert [harness.await_state(name, "ready").status.pid for name in "ab"] == pids
    assert [traffic(harness, name).running_vms for name in "ab"] == [0, 0]
    with client.sandbox(box.id) as box:
        assert box.recovered
    [child] = client.node(node.id).expand([witness.bump(1)])
    assert child.observation.stdout == witness.after(1)
    assert child.timings.start == "hot" or not keeps_hot_vms(client)

    orphans = descendants(pids[0])
    os.kill(pids[0], signal.SIGKILL)
    until(
        lambda: (host := harness.host("a")).state == "ready" and host.status and host.status.pid != pids[0], "a is back"
    )
    harness.only("a")
    assert witness.seen_from(child) == witness.after(1)
    assert [pid for pid in orphans if Path(f"/proc/{pid}/exe").exists()] == []


def test_a_single_servers_data_directory_becomes_an_api_servers(harness, client):
    with Server(harness.folder / "single") as single:
        node = witness.started(single.start().tree("single").root)
        single.stop()
        harness.server.stop()
        try:
            grown = single.start(**harness.settings)
            [child] = grown.node(node.id).expand([witness.bump(1)])
            assert child.uploaded and child.observation.stdout == witness.after(1)
            single.stop()
        finally:
            client = harness.start()
    assert witness.seen_from(client.get_tree("single").node(child.id)) == witness.after(1)


def test_builds_archives_and_prunes_span_the_hosts(harness, client, tmp_path):
    (tmp_path / "Dockerfile").write_text("FROM base\nRUN echo built > /built\n")
    harness.only("a")
    client.build(tmp_path, "built")
    harness.only("b")
    tree = client.tree(template="built")
    [node] = tree.root.expand(["cat /built; head -c 2000000 /dev/urandom > /noise"])
    assert node.observation.stdout == "built\n"
    tree.save(tmp_path / "tree")
    noise = node.read("/noise")

    def stored():
        wait_for_compression(harness.folder / "b/host")
        return sum(file.stat().st_size for file in (harness.folder / "b").glob("host/store/*/*") if file.is_file())

    before = stored()
    assert node.prune().bytes_freed >= before - stored() > 2_000_000
    tree.delete()
    client.gc()
    harness.only("a")
    [loaded] = client.load_tree(tmp_path / "tree").root.children()
    assert loaded.read("/noise") == noise


def test_the_cluster_keeps_the_workers_contract(harness, client):
    settings = harness.settings | {"data_dir": str(harness.server.data_dir)}
    suite = Path(__file__).parents[1] / "treesearch" / "test_worker_contract.py"
    harness.server.stop()
    try:
        env = os.environ | {"CONTRACT_CLUSTER": json.dumps(settings)}
        ran = subprocess.run([sys.executable, "-m", "pytest", "-v", suite], env=env, capture_output=True, text=True)
    finally:
        harness.start()
    assert ran.returncode == 0 and "[cluster] PASSED" in ran.stdout, ran.stdout + ran.stderr


def test_a_host_that_cannot_start_says_why_and_gets_no_work(harness, client, tree):
    harness.add("broken", monitor="firecracker", accelerator="auto", firecracker="/nowhere")
    assert "/nowhere" in harness.await_state("broken", "down").problem
    assert len(tree.root.expand(["true"] * 3)) == 3
    assert "broken" in cli("hosts", client=client).stdout
    harness.kill("broken")


def test_the_example_of_rollout_workers(harness, client, tmp_path):
    env = os.environ | {"TREESEARCH_URL": client.url, "TREESEARCH_API_KEY": client.api_key}
    example = Path(__file__).parents[2] / "examples" / "ray_rollouts.py"
    subprocess.run([sys.executable, example], env=env, cwd=tmp_path, check=True)
    rollouts = [json.loads(line) for line in (tmp_path / "rollouts.jsonl").read_text().splitlines()]
    favoured = {each["task"]: each["completion"] for each in rollouts if each["advantage"] > 0}
    assert (len(rollouts), favoured) == (8, {"distinct": "sort -u words", "backwards": "sort -r words"})
    assert client.tree("ray-rollouts").root.visits == 8
