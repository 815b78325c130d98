"""Callers who give up, and work whose node goes away. The server runs in this process, so its queue can be seen."""

import asyncio
import math
import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import asynccontextmanager

import httpx
import pytest
import uvicorn
from websockets.asyncio.client import connect

import treesearch
from api.app import create_app
from api.middleware.keys import Keys
from tests.servers import COMMAND
from tests.witness import LOOK, START, after, bump
from treesearch.sdk.operations import run_blocking
from treesearch.service import Service
from treesearch.settings import Settings

pytestmark = pytest.mark.slow

MAX_VMS = 2
FOREVER = {"run": "sleep 999", "timeout": 999}


@pytest.fixture(scope="module")
async def service(tmp_path_factory):
    settings = Settings(data_dir=tmp_path_factory.mktemp("data"), max_vms=MAX_VMS, spare_memory_mib=0)
    async with Service.open(settings) as service:
        yield service


@pytest.fixture(scope="module")
async def caller(service):
    app = create_app(service, Keys(service.projects, "key"))
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="off"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        serving = asyncio.create_task(server.serve([listener]))
        async with treesearch.AsyncClient(f"http://127.0.0.1:{listener.getsockname()[1]}", "key") as client:
            yield client
        server.should_exit = True
        await serving


@pytest.fixture
async def root(service, caller, caplog):
    yield (await caller.tree()).root
    await until(lambda: not (waiting(service) or running(service) or service.sandboxes.all()))
    assert not await service.context.worker.blobs.pinned()
    assert not [each for each in caplog.get_records("call") if each.exc_info]


def running(service):
    return len(service.context.worker.vms.pool.running)


def waiting(service):
    """Whether any work holds a node, queued or not."""
    return service.context.in_flight + service.context.prune_protected


async def until(condition):
    async with asyncio.timeout(120):
        while not condition():
            await asyncio.sleep(0.01)


async def hang_up(work, once):
    task = asyncio.ensure_future(work)
    await until(lambda: task.done() or once())
    assert task.cancel(), task.result()
    await asyncio.wait([task])


@asynccontextmanager
async def busy(service, caller, slots=MAX_VMS):
    """Another tree's steps hold that many VMs."""
    before = running(service)
    steps = asyncio.create_task((other := await caller.tree()).root.expand([FOREVER] * slots))
    await until(lambda: running(service) == before + slots)
    try:
        yield
    finally:
        steps.cancel()
        await until(lambda: other.root.id not in waiting(service))


async def terminal(caller, node):
    address = f"ws{caller.url.removeprefix('http')}/v1/browser/nodes/{node.id}/terminal"
    async with connect(address, subprotocols=["terminal", "key"], proxy=None) as socket:
        await socket.send(b"typed ahead\n")
        await socket.wait_closed()


async def test_hanging_up_ends_steps_without_a_key_and_a_retry_finds_those_with_one(service, root):
    keyed = {"run": "sleep 1; echo once", "key": "k"}
    await hang_up(root.expand([FOREVER] * 4 + [keyed]), lambda: running(service) == MAX_VMS)
    await until(lambda: not waiting(service))
    [child] = await root.children()
    assert child.observation.stdout == "once\n" and await root.expand([keyed]) == [child]


async def test_ctrl_c_hangs_up_and_so_does_closing_a_client_that_another_thread_uses(service, caller, root):
    env = os.environ | {"TREESEARCH_URL": caller.url, "TREESEARCH_API_KEY": "key"}
    command = await asyncio.create_subprocess_exec(COMMAND, "expand", root.id, "sleep 999", "--timeout=999", env=env)
    await until(lambda: running(service))
    command.send_signal(signal.SIGINT)
    await command.wait()
    await until(lambda: not waiting(service))

    with treesearch.Client(caller.url, "key") as client:
        steps = asyncio.create_task(asyncio.to_thread(lambda: client.node(root.id).expand([FOREVER])))
        await until(lambda: running(service))
    await until(lambda: not waiting(service))
    with pytest.raises(treesearch.Unreachable):
        await steps


async def test_hanging_up_takes_any_work_out_of_the_queue(service, caller, root, tmp_path):
    [node] = await root.expand(["touch /f"])
    async with busy(service, caller):
        for work in (
            lambda: node.expand(["true"]),
            lambda: node.grade("true"),
            lambda: node.diff(),
            lambda: node.read("/f"),
            lambda: node.warm(2),
            lambda: node.link_to(paths=["/f"]),
            lambda: node.save_image(tmp_path / "image"),
            lambda: terminal(caller, node),
        ):
            await hang_up(work(), lambda: waiting(service).keys() & {node.id, root.id})
            await until(lambda: not waiting(service).keys() & {node.id, root.id})
    assert (await node.children(), (await node.refresh()).reward) == ([], None)


@pytest.mark.parametrize("error", [treesearch.NodePruned, treesearch.NotFound])
async def test_a_prune_or_a_deletion_ends_queued_and_running_work(service, caller, root, error):
    [node] = await root.expand(["touch /f"])
    steps = asyncio.create_task(node.expand([FOREVER | {"key": "k"}, FOREVER, FOREVER], return_errors=True))
    await until(lambda: running(service) == MAX_VMS)
    others = asyncio.gather(node.grade("true"), node.read("/f"), return_exceptions=True)
    await until(lambda: waiting(service)[node.id] == 5)
    await (node.prune() if error is treesearch.NodePruned else (await caller.get_tree(root.tree)).delete())
    async with asyncio.timeout(120):
        assert [type(each) for each in await steps + await others] == [error] * 5


async def test_a_download_that_a_prune_cuts_short_fails_and_says_why(service, caller, root, caplog):
    class Stalled:
        """Its first write waits until the node is gone."""

        def write(self, _):
            asyncio.run_coroutine_threadsafe(node.prune(), loop).result()

    [node], loop = await root.expand(["truncate -s 1G /large"]), asyncio.get_running_loop()
    with treesearch.Client(caller.url, "key") as client, pytest.raises(treesearch.Unreachable, match="cut short"):
        download = client._transport.download(f"/v1/nodes/{node.id}/files", Stalled(), path="/large")
        await asyncio.to_thread(run_blocking, download)
    assert "cut short: the node was pruned" in caplog.text


async def test_a_swapped_sandbox_is_read_as_it_is_and_its_deletion_frees_its_captures(service, root):
    sandboxes, stored = service.sandboxes, service.context.worker.blobs.digests

    async def read():
        async with sandboxes.guest_or_fork(box.id) as guest:
            return await guest.files.read_all("/dev/shm/f", 100)

    async def swap_out():
        async with service.context.slots(root.id, count=MAX_VMS):
            assert not sandboxes.open_vms()

    [box], before = await root.branch(), await stored()
    async with box:
        await box.run("echo new > /dev/shm/f")
        used = (vm := sandboxes._runtime.vm_of(box.id)).used
        await swap_out()
        assert (await read(), vm.used) == (b"new\n", used)
        await swap_out()
        assert await stored() > before
    assert await stored() == before


async def test_a_sandbox_past_its_budget_does_not_return_unasked(service, caller, root):
    boxes = [(await tree.root.branch())[0] for tree in (await caller.tree(budget={"bytes": 1}), await caller.tree())]
    spent, other = (service.sandboxes._runtime.vm_of(box.id) for box in boxes)
    async with boxes[0], boxes[1]:
        async with service.context.slots(root.id, count=MAX_VMS):
            spent.swapped = other.swapped = -math.inf
        await until(lambda: other.ticket)
        assert len(service.context.queue.held) == 1
        assert (await boxes[0].run("echo asked")).stdout == "asked\n"


async def test_a_reader_who_waits_behind_a_pause_does_not_undo_it(service, root):
    [box] = await root.branch()
    async with box:
        pausing = asyncio.create_task(service.sandboxes.pause(box.id))
        await asyncio.sleep(0)
        async with service.sandboxes.guest_or_fork(box.id) as guest:
            assert await guest.files.read_all("/etc/passwd", 1 << 20)
        assert (await pausing).state == (await box.refresh()).state == "paused"


async def post(caller, path, key=None, **body):
    headers = {"X-API-Key": "key"} | ({"Idempotency-Key": key} if key else {})
    async with httpx.AsyncClient(headers=headers, timeout=None, trust_env=False) as http:
        return (await http.post(caller.url + path, json=body)).raise_for_status().json()


async def test_hanging_up_on_a_start_leaves_no_sandbox_and_no_tree(service, caller, root):
    [box] = await root.branch()
    await box.pause()
    async with box, busy(service, caller):
        trees = len(await caller.trees())
        for work in (
            lambda: root.branch(2),
            lambda: root.branch(2, key="queued"),
            lambda: caller.start("base"),
            lambda: box.fork(2),
            lambda: box.run("touch /ran"),
            lambda: post(caller, "/sandboxes", "queued", templateID="base"),
            lambda: post(caller, f"/sandboxes/{box.id}/fork", "queued", count=2),
        ):
            await hang_up(work(), lambda: service.context.prune_protected)
            await until(lambda: not service.context.prune_protected)
        assert [(each.id, each.state) for each in await caller.sandboxes()] == [(box.id, "paused")]
        while len(await caller.trees()) != trees:  # The tree of a start goes last.
            pass


async def test_deleting_a_tree_ends_a_queued_branch(service, caller, root):
    async with busy(service, caller):
        branch = asyncio.create_task(root.branch(2))
        await until(lambda: service.context.prune_protected)
        await (await caller.get_tree(root.tree)).delete()
        with pytest.raises(treesearch.NotFound):
            await branch


async def test_a_key_names_the_same_sandboxes(service, caller, root, monkeypatch):
    monkeypatch.setattr(service.context, "settings", service.settings.model_copy(update={"max_forks": 1}))
    (first, second), again = await asyncio.gather(root.branch(2, key="pair"), root.branch(2, key="pair"))
    assert again == [first, second] and first != second
    for other in root.branch(1, key="pair"), first.fork(2, key="pair"), caller.start(root.id, key="pair"):
        with pytest.raises(treesearch.Conflict, match="another request"):
            await other
    await first.close()
    anew, kept = await root.branch(2, key="pair")
    assert kept == second and anew != first
    await anew.close()

    async def e2b_fork():
        [copy] = await post(caller, f"/sandboxes/{kept.id}/fork", "once", count=1)
        return [await caller.sandbox(copy["sandbox"]["sandboxID"])]

    for start in e2b_fork, lambda: kept.fork(key="once"), lambda: asyncio.gather(caller.start(root.id, key="once")):
        [box] = await start()
        assert await start() == [box]
        await box.close()
    await kept.close()


async def test_a_retry_waits_for_the_command_whose_caller_hung_up(service, root):
    [node] = await root.expand([f"mkfifo /begun /go; {START}"])
    [box] = await node.branch()
    async with box:
        slow = f"echo > /begun; read line < /go; {bump(1)}"
        begun = asyncio.create_task(box.run("read line < /begun"))
        await hang_up(box.run(slow, key="k"), begun.done)
        halfway = await box.checkpoint()
        retry = asyncio.create_task(box.run(slow, key="k"))
        await box.run("echo > /go")
        assert (await retry).stdout == (await box.run(LOOK)).stdout == after(1)
        done = await box.checkpoint()
        await box.rollback(halfway)
        with pytest.raises(treesearch.Conflict, match="began"):
            await box.run(slow, key="k")
        await box.rollback(done)
        assert (await box.run(slow, key="k")).stdout == after(1)


LEAVING = """
import treesearch
from concurrent.futures import ThreadPoolExecutor

pool = ThreadPoolExecutor(3)
try:
    with treesearch.local(max_vms=1) as client:
        root, forever = client.tree().root, {"run": "sleep 999", "timeout": 999}
        work = [pool.submit(root.expand, [forever | {"key": "k"}, forever]), pool.submit(root.grade, "sleep 999")]
        work += [pool.submit(list, client.get_tree(root.tree).batch([(root, forever)])), pool.submit(root.diff, root)]
        while not client.server()["running_vms"]:
            pass
        raise KeyboardInterrupt
except KeyboardInterrupt:
    print(*{type(each.exception()).__name__ for each in work})
"""


def test_local_is_left_quietly_with_work_under_way():
    left = subprocess.run([sys.executable, "-c", LEAVING], capture_output=True, text=True, timeout=600)
    assert left.stdout == "Unreachable\n", left.stderr
    assert not re.search("Traceback|graceful|ASGI", left.stderr), left.stderr
