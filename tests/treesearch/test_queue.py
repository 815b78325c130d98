"""The queue for VMs, with real guests."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack

import e2b
import pytest

import treesearch
from tests.servers import Server
from tests.treesearch import test_lifetimes as lifetimes
from treesearch.models.actions import Run
from treesearch.models.grading import Grader
from treesearch.models.projects import NewProject
from treesearch.models.requests import OpenTree
from treesearch.sandboxes import SandboxSpec
from treesearch.service import Service
from treesearch.settings import Settings

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """Room for two VMs. With no spare monitors, every monitor holds a guest."""
    with Server(tmp_path_factory.mktemp("queue") / "data") as server:
        server.start(max_vms=2, max_queue=44, spare_monitors=0, queue_seconds=120)
        yield server


def most_guests(server, *calls):
    """Make the calls at once. Returns the most monitors that were seen meanwhile, and the results."""
    most = 0
    with ThreadPoolExecutor(len(calls)) as pool:
        futures = [pool.submit(call) for call in calls]
        while not all(future.done() for future in futures):
            monitors = [line for line in server.processes().values() if "storage.disk" not in line]
            most = max(most, len(monitors), server.client.server()["running_vms"])
    return most, [future.result() for future in futures]


def test_episodes_that_fill_the_server_are_graded_and_notice_nothing(small):
    root = small.client.tree().root
    boxes = root.branch(2)
    for box in boxes:
        box.run({"session": "shell", "input": f"word={box.id}; sleep 999 &"})
        box.run({"run": "echo once >> /dev/shm/f", "key": "k"})
    nodes = [box.checkpoint() for box in boxes]
    for box in boxes:
        box.run("echo before")
    most, grades = most_guests(small, *(lambda node=node: node.grade("grep once /dev/shm/f") for node in nodes))
    assert (most, [grade.reward for grade in grades]) == (2, [1, 1])
    assert [(box.refresh().state, box.node) for box in boxes] == [("running", node.id) for node in nodes]
    with pytest.raises(treesearch.Busy, match="max_vms"):
        root.branch()
    for box, node in zip(boxes, nodes, strict=True):
        box.run({"run": "echo once >> /dev/shm/f", "key": "k"})
        box.run({"session": "shell", "input": "kill -0 $! && echo $word; cat /dev/shm/f"})
        later = box.checkpoint()
        assert (later.parent, later.observation.stdout) == (node.id, f"before\n{box.id}\nonce\n")
        box.close()


def test_calls_that_need_two_vms_keep_to_the_limit(small):
    root = small.client.tree().root
    [node] = root.expand(["mkdir /app; echo new > /app/f"])
    [box] = root.branch()
    clean = lambda: node.grade("grep new /app/f", mode="clean", paths=["/app"], bashrc=True).reward  # noqa: E731
    diff = lambda: [file.path for file in node.diff(paths=["/app"]).files]  # noqa: E731
    rollback = lambda: box.rollback(node).read("/app/f")  # noqa: E731
    assert most_guests(small, diff, diff, clean, rollback) == (2, [["/app/f"], ["/app/f"], 1, b"new\n"])
    box.close()


def test_a_tree_that_fills_the_queue_delays_another_by_one_turn(small):
    crowd, other = small.client.tree(), small.client.tree()
    results = crowd.batch([(crowd.root, "sleep 1")] * 45, id="crowd")
    next(results)
    assert other.root.grade("true").reward == 1
    done = crowd.refresh().spent.nodes
    crowd.cancel("crowd")
    assert done < 12 and len(list(results)) == 44


def test_a_swapped_sandbox_returns_unasked_and_outlasts_a_stop(server):
    client = server.start(max_vms=1, queue_seconds=20)
    sandbox, root = e2b.Sandbox.create(**lifetimes.pointed_at(client)), client.tree().root
    sandbox.commands.run("echo held > /dev/shm/f")
    [node] = root.expand(["echo new > /tmp/f"])
    lifetimes.until(lambda: client.hosts()[0].sandboxes == 1)
    assert [file.path for file in node.diff(paths=["/tmp"]).files] == ["/tmp/f"]
    server.stop()
    assert server.start().sandbox(sandbox.sandbox_id).read("/dev/shm/f") == b"held\n"


def test_a_build_takes_the_one_slot_from_a_sandbox_that_waits(server, tmp_path):
    client, context = server.start(max_vms=1, spare_monitors=0, queue_seconds=120), tmp_path / "context"
    context.mkdir()
    (context / "Dockerfile").write_text("FROM base\nRUN echo built > /f\n")
    with client.start() as box:
        box.run("echo held > /dev/shm/f")
        assert most_guests(server, lambda: client.build(context, "built"))[0] == 1
        assert client.tree(template="built").root.read("/f") == b"built\n"
        assert box.read("/dev/shm/f") == b"held\n"


async def until(condition):
    async with asyncio.timeout(300):
        while not condition():
            await asyncio.sleep(0.01)


async def test_a_sandbox_that_waits_for_a_vm_can_be_cancelled_and_leaves_nothing(tmp_path):
    async with Service.open(Settings(data_dir=tmp_path, max_vms=2)) as service, AsyncExitStack() as held:
        sandboxes, tree = service.sandboxes, await service.trees.open("default", OpenTree())
        [paused] = await sandboxes.branch(tree.root, 1)
        await sandboxes.pause(paused.id)

        async def cancelled(call, when=lambda: sandboxes._runtime.admission.running):
            task = asyncio.create_task(call)
            await until(when)
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            assert [(row.id, row.paused_by_user) for row in sandboxes.all()] == [(paused.id, True)]
            assert not (sandboxes._runtime.admission.running or service.context.prune_protected)

        await held.enter_async_context(service.context.fork(tree.root))
        await cancelled(sandboxes.branch(tree.root, 2), when=sandboxes.open_vms)
        await held.enter_async_context(service.context.fork(tree.root))
        await cancelled(sandboxes.create(SandboxSpec(project="default", source="base")))
        await cancelled(sandboxes.resume(paused.id))
        await cancelled(sandboxes.fork(paused.id, 2))
        await held.aclose()
        assert (await service.context.worker.status()).running_vms == 0
        assert [each.id for each in await service.trees.all("default")] == [tree.id]


async def test_a_quota_and_a_full_queue_bind_only_their_own_project(tmp_path, monkeypatch):
    async with Service.open(Settings(data_dir=tmp_path, max_vms=2, max_queue=2)) as service:
        sandboxes, queue = service.sandboxes, service.context.queue
        async with service.lineage.writing():
            service.lineage.projects.add(NewProject(name="small", max_vms=1))
        own, other = [(await service.trees.open(project, OpenTree())).root for project in ("small", "default")]
        [box] = await sandboxes.branch(own, 1)
        async with sandboxes.guest(box.id) as guest:
            await guest.run(Run(run="echo held > /dev/shm/f"))
            queued = asyncio.create_task(service.expander.expand(own, [Run(run="true")] * 4))
            await until(lambda: queue.waiting)
            with pytest.raises(treesearch.Busy, match="max_queue"):
                await service.expander.expand(own, [Run(run="true")])
            [step] = await service.expander.expand(other, [Run(run="echo room")])
            assert step.observation.stdout == "room\n" and not queued.done()
            queued.cancel()
        assert (await service.nodes.grade(own, Grader(run="true"))).reward == 1

        await sandboxes.resume(box.id)
        with monkeypatch.context() as patch, pytest.raises(TypeError):
            patch.setattr(service.context.worker.vms, "open", lambda *_: None)
            await sandboxes.rollback(box.id, own)
        assert not queue.held
        await service.collector.collect()
        assert (await sandboxes.run(box.id, Run(run="cat /dev/shm/f"))).stdout == "held\n"


async def test_a_dead_sandbox_gives_up_its_slot_and_stays_dead_until_a_rollback(tmp_path):
    async with Service.open(Settings(data_dir=tmp_path, max_vms=1)) as service:
        sandboxes, root = service.sandboxes, (await service.trees.open("default", OpenTree())).root
        [box] = await sandboxes.branch(root, 1)
        with pytest.raises(treesearch.GuestDied):
            await sandboxes.run(box.id, Run(run="echo c > /proc/sysrq-trigger"))
        assert (await service.nodes.grade(root, Grader(run="true"))).reward == 1
        with pytest.raises(treesearch.GuestDied, match="roll the sandbox back"):
            await sandboxes.run(box.id, Run(run="true"))
        await sandboxes.rollback(box.id, root)
        assert (await sandboxes.run(box.id, Run(run="echo alive"))).stdout == "alive\n"
