"""Partitions, the loss of Ray's head, and second API servers. Each test leaves an API server, and hosts `a` and `b`."""

import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from pathlib import Path

import pytest

import treesearch
from tests import witness
from tests.cluster.harness import HEAD, RAY, descendants, until
from tests.cluster.machines import TIMEOUT, Machines
from tests.servers import Server, wait_for_exit
from tests.test_deploy import containers, environment, readme_secrets

pytestmark = [pytest.mark.slow, pytest.mark.waits]


@pytest.fixture(scope="module")
def harness():
    with Machines() as harness:
        harness.add("a")
        harness.add("b")
        harness.server = harness.api_server("server")
        harness.server.start()
        yield harness


@pytest.fixture(scope="module")
def pool():
    """A server dies with the thread that started it, so these outlive the tests."""
    pool = ThreadPoolExecutor(8)
    yield pool
    pool.shutdown(wait=False)


@pytest.fixture
def client(harness):
    harness.only("a", "b")
    yield harness.client
    print(harness.server.log.read_text())


def busy_sandbox(node):
    """It has done 7, which a node holds, and 8, which none does."""
    [box] = node.branch()
    box.run(f"sleep 0; {witness.bump(7)}")  # So that its host has the program's blocks.
    box.checkpoint()
    box.run(witness.bump(8))
    return box


def in_flight(harness, pool, name, *calls):
    """Each call opens one VM on that host."""
    before = harness.host(name).status.running_vms
    futures = [pool.submit(call) for call in calls]
    until(lambda: harness.host(name).status.running_vms == before + len(calls), "the calls are in flight")
    return futures


def slow_step(node, seconds):
    return lambda: node.expand([{"run": f"sleep {seconds}; {witness.bump(1)}", "key": "slow"}])[0]


def monitors(harness, name):
    found = Server(harness.folder / name / "host").processes()
    return {pid for pid, command in found.items() if "storage.disk" not in command}


@contextmanager
def unsent_node(harness, name):
    """A node that only this host has, in a tree of its own. New work then goes to the other host."""
    harness.only(name)
    parent = witness.started(harness.client.tree().root)
    harness.lines[name].allowance = -1
    try:
        [node] = parent.expand([{"run": witness.bump(5), "wait_for_upload": False}])
        with pytest.raises(treesearch.Unreachable):
            harness.client.drain(name)
        harness.only({"a": "b", "b": "a"}[name])
        yield node
    finally:
        harness.lines[name].allowance = float("inf")


def assert_ends_and_leaves_nothing(harness, name, pids):
    assert harness.nodes[name].wait(300), "it fails, so whatever runs it starts it again"
    wait_for_exit(pids)
    until(lambda: str(harness.folder / name) not in Path("/proc/self/mounts").read_text(), "its mount is gone")


def test_kuberay_gets_past_its_wait_for_the_head_with_the_variables_that_it_copies(harness, tmp_path):
    def status(env):
        check = [RAY, "health-check", "--address", HEAD]  # The operator repeats this until it succeeds.
        return subprocess.run(check, env=env | {"HOME": str(tmp_path)}, capture_output=True).returncode

    assert status(environment(containers()["wait-gcs-ready"], readme_secrets(os.environ["RAY_AUTH_TOKEN"]))) == 0
    assert status({}) != 0


def test_a_short_partition_only_delays(harness, pool, tree):
    harness.only("a")
    box = busy_sandbox(start := witness.started(tree.root))
    [step] = in_flight(harness, pool, "a", slow_step(start, 3))
    with harness.unplugged("a"):
        command = pool.submit(box.run, witness.bump(9))
        assert not wait([command], timeout=TIMEOUT / 8).done
    assert step.result().observation.stdout == witness.after(1)
    assert (command.result().stdout, box.refresh().recovered) == (witness.after(7, 8, 9), False)
    box.close()


def test_a_host_cut_off_from_the_api_server_ends_its_vms_and_its_work_goes_on_elsewhere(harness, pool, client, tree):
    harness.only("a")
    box = busy_sandbox(start := witness.started(tree.root))
    step, grade = in_flight(harness, pool, "a", slow_step(start, 4), lambda: start.grade("sleep 4"))
    client.undrain("b")
    worker = harness.host("a").status.pid
    before = monitors(harness, "a")
    with harness.partition("a", "server"):
        with pytest.raises(treesearch.HostLost, match="has not answered"):
            box.run(witness.bump(9))
        assert step.result().observation.stdout == witness.after(1)
        assert grade.result().reward == 1
        until(lambda: box.refresh().recovered, "the sandbox says that it was lost")
        assert len(before - monitors(harness, "a")) >= 2, "the sandbox's VM and the grader's have ended"
        assert box.resume().run(witness.bump(2)).stdout == witness.after(7, 2)

    status = harness.await_state("a", "ready").status
    assert (status.pid, status.running_vms) == (worker, 0)
    with box:
        assert witness.seen_from(box.checkpoint()) == witness.after(7, 2)
    assert len(start.children()) == 2, "the sandbox's, and one for the step"
    assert not client.check().problems


def test_a_host_cut_off_from_its_peers_uses_the_repository(harness, client, tree):
    harness.only("a")
    [made] = witness.started(tree.root).expand([f"{witness.bump(2)}; head -c 300000 /dev/urandom > /big; sync"])
    with unsent_node(harness, "a") as unsent:
        served = harness.host("a").status.served_bytes
        with harness.partition("b", "a"):
            [child] = made.expand([f"echo 3 > /proc/sys/vm/drop_caches; cat /big | wc -c; {witness.bump(3)}"])
            assert child.observation.stdout == "300000\n" + witness.after(2, 3)
            assert harness.host("a").status.served_bytes == served
            with pytest.raises(treesearch.Unreachable, match="does not answer"):
                unsent.expand(["true"])
    assert witness.seen_from(unsent.wait_uploaded()) == witness.after(5)


def test_a_host_cut_off_for_longer_than_rays_health_check_ends_and_can_join_again(harness, pool, client, tree):
    harness.only("a")
    box = busy_sandbox(start := witness.started(tree.root))
    [step] = in_flight(harness, pool, "a", slow_step(start, 3))
    client.undrain("b")
    old, pids = harness.host("a").id, descendants(harness.nodes["a"].pid)
    with harness.unplugged("a"):
        assert step.result().observation.stdout == witness.after(1)
        until(lambda: "has left" in harness.host("a").problem, "Ray has given it up")
    assert_ends_and_leaves_nothing(harness, "a", pids)

    harness.start_node("a")
    until(lambda: harness.host("a").id != old, "it has joined again")
    harness.only("a")
    with box:
        assert box.refresh().recovered and box.resume().run(witness.LOOK).stdout == witness.after(7)
    assert len(start.children()) == 2 and witness.seen_from(step.result()) == witness.after(1)


@pytest.mark.parametrize("back_at_once", [False, True])
def test_without_the_head_all_stop_and_started_again_have_every_node(harness, pool, client, tree, back_at_once):
    with unsent_node(harness, "b") as unsent:
        box = busy_sandbox(start := witness.started(tree.root))
        [step] = in_flight(harness, pool, "a", slow_step(start, 3))
        pids = {name: descendants(harness.nodes[name].pid) for name in "ab"}
        harness.kill("head")
        if back_at_once:
            harness.start_node("head")
        assert harness.server.ended(), "it fails, so whatever runs it starts it again"
        assert isinstance(step.exception(), treesearch.TreesearchError | None)
        for name in "ab":
            assert_ends_and_leaves_nothing(harness, name, pids[name])

    if not back_at_once:
        harness.start_node("head")
    harness.start_node("a")
    client = harness.server.start()
    with pytest.raises(treesearch.Unreachable, match="may yet rejoin"):
        client.node(unsent.id).wait_uploaded(3)
    harness.start_node("b")
    harness.await_state("b", "ready")
    assert witness.seen_from(client.node(unsent.id).wait_uploaded()) == witness.after(5)

    start = client.node(start.id)
    assert slow_step(start, 3)().observation.stdout == witness.after(1) and len(start.children()) == 2
    with client.sandbox(box.id) as box:
        assert back_at_once or not box.recovered, "there was time to pause it"
        assert box.resume().run(witness.LOOK).stdout == (witness.after(7) if box.recovered else witness.after(7, 8))
    assert not client.check().problems


def waiting(pool, api_server):
    started = pool.submit(api_server.start)
    until(
        lambda: (
            started.done() or (api_server.log.exists() and "has an API server already" in api_server.log.read_text())
        ),
        "it says that it waits",
    )
    assert not started.done()
    return started


def test_a_second_api_server_waits_and_never_collects_what_the_first_has_yet_to_upload(harness, pool, client):
    other = harness.api_server("other")
    with unsent_node(harness, "a") as unsent:
        started = waiting(pool, other)
        assert witness.seen_from(witness.started(client.tree().root)) == witness.after()
        harness.server.kill()
        started.result().gc()
        assert other.stop() == 0
    client = harness.server.start()
    assert witness.seen_from(client.node(unsent.id).wait_uploaded()) == witness.after(5)


def test_a_copy_takes_over_from_an_api_server_that_is_cut_off_and_loses_none_of_its_work(harness, pool, client, tree):
    start = witness.started(tree.root)
    first, copy = harness.server, harness.api_server("copy")
    shutil.copytree(first.data_dir, copy.data_dir, symlinks=True)
    [later] = start.expand([witness.bump(1)])

    def claims():
        prefix = harness.settings["repository"].removeprefix("s3://trees/")
        return {
            each["Key"]
            for each in harness.s3.client.list_objects(Bucket="trees", Prefix=f"{prefix}/claims/")["Contents"]
        }

    before, started = claims(), waiting(pool, copy)
    assert claims() == before
    with harness.unplugged("server"):
        assert first.ended(), "it has stopped by itself"
        harness.server, client = copy, started.result()

    [own] = client.node(start.id).expand([witness.bump(2)])
    client.gc()
    assert before <= claims()
    # Only a server that has nothing but the repository can tell what is there.
    for node, name, step in ((later, tree.name, 1), (own, f"{tree.name}~", 2)):
        with Server(harness.folder / "alone") as alone:
            elsewhere = alone.start(**{key: value for key, value in harness.settings.items() if key != "ray"})
            stored = min(each.name for each in elsewhere.trees() if each.name.startswith(name))
            assert witness.seen_from(elsewhere.get_tree(stored).node(node.id)) == witness.after(step)
