"""Times to live, idle sandboxes, and what deleting a sandbox frees."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import e2b
import pytest

import treesearch
from treesearch.models.requests import OpenTree
from treesearch.service import Service
from treesearch.settings import Settings


def pointed_at(client):
    return {"api_url": client.url, "sandbox_url": client.url, "api_key": client.api_key, "domain": "localhost"}


def until(condition):
    """Deadlines pass by the clock, and raise no event to wait on."""
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)


def test_a_write_without_sync_survives_the_timeout(client):
    with client.start() as box:
        box.run("echo kept > /f; echo held > /dev/shm/f")
        box.update(timeout=0.01)
        until(lambda: box.refresh().state == "paused")
        assert box.update(timeout=None).run("cat /f /dev/shm/f").stdout == "kept\nheld\n"
        assert box.refresh().expires is None


def test_traffic_resumes_only_a_sandbox_that_allows_it(client):
    def timed_out(auto_resume):
        lifecycle = {"on_timeout": "pause", "auto_resume": auto_resume}
        sandbox = e2b.Sandbox.create(lifecycle=lifecycle, **pointed_at(client))
        sandbox.files.write("f", "kept")
        sandbox.set_timeout(0)
        until(lambda: sandbox.get_info().state == "paused")
        return sandbox

    with timed_out(auto_resume=True) as sandbox:
        assert sandbox.files.read("f") == "kept"
    with timed_out(auto_resume=False) as sandbox:
        with pytest.raises(e2b.SandboxException, match="not found"):
            sandbox.files.read("f")
        assert sandbox.connect().files.read("f") == "kept"


def test_a_timeout_or_a_retention_deletes(client):
    boxes = {client.start(timeout=0, on_timeout="delete"), client.start(timeout=0, retention=0)}
    trees = {box.tree for box in boxes}
    until(lambda: not trees & {tree.id for tree in client.trees()})
    assert not boxes & set(client.sandboxes())


def test_a_pause_loses_nothing_that_was_acknowledged(client):
    acknowledged, progress, stop = [], threading.Semaphore(0), threading.Event()

    def write(box):
        for number in range(1_000_000):
            if stop.is_set():
                return
            try:
                box.run(f"echo {number} >> /log")
                acknowledged.append(str(number))
            except treesearch.Conflict:
                pass
            progress.release()

    with client.start() as box, ThreadPoolExecutor() as pool:
        writer = pool.submit(write, client.sandbox(box.id))
        for _ in range(5):
            count = len(acknowledged)
            while len(acknowledged) < count + 2 and not writer.done():
                progress.acquire(timeout=1)
            box.pause()
        stop.set()
        writer.result()
        assert set(acknowledged) <= set(box.run("cat /log").stdout.split())


def test_a_dead_guest_times_out_at_its_last_node(client):
    with client.start() as box:
        with pytest.raises(treesearch.GuestDied):
            box.run("echo c > /proc/sysrq-trigger")
        box.update(timeout=0)
        until(lambda: box.refresh().state == "paused")
        assert box.recovered


def test_deleting_keeps_only_what_leads_to_something_wanted(client, tree):
    with client.start() as box:
        on_the_way = box.pause().node
        [child] = client.node(on_the_way).expand(["echo a > /f"])
        beside = box.resume().pause().node
    assert {node.id for node in client.get_tree(box.tree).nodes()} == {n.id for n in child.path()}
    assert beside != on_the_way
    assert child.read("/f") == b"a\n"

    with client.start(tree.root.id) as box:
        in_a_named_tree = box.pause().node
    assert client.node(in_a_named_tree).state == "ready"


def test_times_hold_across_restarts_and_deleting_frees_the_store(server):
    client = server.start(max_forks=2, max_vms=6)
    before = set(server.blobs())
    box = client.start(timeout=3600)
    box.run("echo kept > /f")
    forks = e2b.Sandbox.fork(box.id, count=6, **pointed_at(client))
    assert [type(fork) for fork in forks] == [e2b.Sandbox] * 5 + [e2b.RateLimitException]
    assert {each.node for each in client.sandboxes()} == {box.refresh().node}
    doomed, *others = (client.sandbox(fork.sandbox_id) for fork in forks[:5])
    for other in others:
        other.close()
    doomed.update(timeout=2, on_timeout="delete")
    server.stop()

    client = server.start()
    until(lambda: client.sandboxes() == [box])
    assert client.sandbox(box.id).expires == box.expires
    assert e2b.Sandbox.get_info(box.id, **pointed_at(client)).state == "running"
    assert client.sandbox(box.id).run("cat /f").stdout == "kept\n"
    client.sandbox(box.id).close()
    assert (client.trees(), set(server.blobs())) == ([], before)


@pytest.mark.slow
def test_after_a_crash_nothing_resumes_unasked_and_nothing_is_deleted_unasked(server):
    client = server.start()
    kept = client.start(timeout=3600, auto_resume=False)
    doomed = client.start(timeout=3600, on_timeout="delete")
    server.kill()
    client = server.start()
    assert [(box.recovered, box.expires) for box in client.sandboxes()] == [(True, None), (True, doomed.expires)]
    assert e2b.Sandbox.get_info(kept.id, **pointed_at(client)).state == "paused"


@pytest.mark.slow
def test_idle_sandboxes_give_up_cpu_and_then_their_place(server):
    client = server.start(max_vms=3, spare_memory_mib=0)
    idle, busy = client.start(), client.start()
    idle.run("echo held > /dev/shm/f; while :; do :; done > /dev/null 2>&1 &")

    def ticks():
        stats = [Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split() for pid in server.processes()]
        return sum(int(fields[11]) + int(fields[12]) for fields in stats)

    def is_quiet():
        start = ticks()
        busy.run("sleep 1")
        return ticks() - start < 25

    until(lambda: not is_quiet())
    idle.update(idle_after=0)
    until(is_quiet)
    assert idle.refresh().state == "running"

    client.start(), client.start()
    assert (idle.refresh().state, busy.refresh().state) == ("paused", "running")
    with pytest.raises(treesearch.Busy):
        client.start()
    busy.close()
    assert idle.run("cat /dev/shm/f").stdout == "held\n"


def test_idle_sandboxes_give_up_memory_when_the_host_is_short(server):
    client = server.start(spare_memory_mib=1 << 30)
    options = pointed_at(client)
    busy, sandbox = client.start(), e2b.Sandbox.create(metadata={"treesearch.idle_after": "0"}, **options)
    until(lambda: client.sandbox(sandbox.sandbox_id).state == "paused")
    assert (sandbox.get_info().state, busy.refresh().state) == ("running", "running")
    assert sandbox.commands.run("echo awake").stdout == "awake\n"


async def test_a_long_lived_sandbox_is_asked_for_its_memory_between_requests(tmp_path, monkeypatch):
    async with Service.open(Settings(data_dir=tmp_path)) as service:
        asked = asyncio.Queue()
        monkeypatch.setattr(service.context.worker.vms, "reclaim", asked.put)
        [box] = await service.sandboxes.branch((await service.trees.open("default", OpenTree())).root, 1)
        async with service.sandboxes.guest(box.id) as guest:
            monkeypatch.setattr("treesearch.sandboxes.lifecycle.RECLAIM_EVERY", 0)
            await guest.processes.run(["sleep", "1"])
            assert asked.empty()
        assert await asked.get() == await asked.get() == guest.vm
