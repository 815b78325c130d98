"""Parts of a real service are stopped under a guest. The time that this takes is never the agent's."""

import asyncio
import itertools
import os
import signal
import time

import pytest

from envd.client import EnvdClient
from storage.disk import client as disk_client
from storage.errors import Unavailable
from tests.servers import wait_for_exit
from treesearch.builds.commands import LoggedProcess
from treesearch.errors import BuildFailed, Unreachable
from treesearch.guest.files import CHUNK
from treesearch.models.actions import Patch, Run, Sequence, Session, Write
from treesearch.models.grading import Grader
from treesearch.models.requests import OpenTree
from treesearch.service import Service
from treesearch.service.grade import grade
from treesearch.settings import Settings
from treesearch.worker import stall_watch
from vmm import process
from vmm.instance import Instance

pytestmark = [pytest.mark.slow, pytest.mark.waits]

ENDLESS = "dd if=/dev/vda of=/dev/null count=1 iflag=direct; sleep 600"


@pytest.fixture(scope="module")
async def service(tmp_path_factory):
    async with Service.open(Settings(data_dir=tmp_path_factory.mktemp("data"))) as service:
        yield service


@pytest.fixture(scope="module")
def vms(service):
    return service.context.worker.vms


@pytest.fixture
async def root(service):
    return (await service.trees.open("default", OpenTree())).root


async def step(service, node, action):
    [child] = await service.expander.expand(node, [action])
    if isinstance(child, Exception):
        raise child
    return child


@pytest.mark.parametrize("number", [signal.SIGSTOP, signal.SIGKILL])
async def test_idle_monitors_that_are_stopped_or_killed_are_replaced(service, vms, root, number):
    count = Run(run="echo ran >> /count; cat /count")
    parent = await step(service, root, count)
    await vms.warm(service.lineage.nodes.manifest(parent.id))
    prewarm = vms.pool.runtimes["vm"].prewarm
    for image in prewarm.images:
        prewarm.refill(image)
    spares = await asyncio.gather(*(each for waiting in prewarm._waiting.values() for each in waiting))
    idle = [each.machine.pid for each in (*spares, *vms.pool.hot_vms) if each.alive]
    assert spares and vms.pool.hot_vms
    for pid in idle:
        os.kill(pid, number)
    assert (await step(service, parent.id, count)).observation.stdout == "ran\nran\n"
    await asyncio.to_thread(wait_for_exit, idle)
    await step(service, parent.id, count)  # A fork clears the pool of those that have ended.
    assert not {each.machine.pid for each in vms.pool.hot_vms} & {*idle}


async def test_idle_monitors_that_are_stopped_as_they_are_taken_are_replaced(service, root, monkeypatch):
    count = Run(run="echo ran >> /count; cat /count")
    parent, resume, stopped = await step(service, root, count), Instance.resume, []

    async def stop_the_first_two(instance):
        if len(stopped) < 2:
            stopped.append(instance)
            os.kill(instance.machine.pid, signal.SIGSTOP)
        await resume(instance)

    monkeypatch.setattr(Instance, "resume", stop_the_first_two)
    assert (await step(service, parent.id, count)).observation.stdout == "ran\nran\n"
    assert [each.alive for each in stopped] == [False, False]


@pytest.fixture
async def guest(service, root):
    async with service.context.fork(root) as guest:
        await guest.run(Run(run="true"))
        yield guest


@pytest.fixture
def stall(vms, monkeypatch):
    """Stops a part of the service for some seconds, or for good, at the next call of one of envd's operations."""

    def stall(part, operation, seconds=1.2):
        real = EnvdClient.call

        async def call(envd, name, /, *arguments, **options):
            if name == operation:
                monkeypatch.setattr(EnvdClient, "call", real)
                [instance] = [each for each in vms.pool.running if each.envd is envd]
                if part == "loop":
                    time.sleep(seconds)
                else:
                    pid = instance.machine.pid if part == "monitor" else instance.disk._process.popen.pid
                    os.kill(pid, signal.SIGSTOP)
                    if seconds:
                        asyncio.get_running_loop().call_later(seconds, os.kill, pid, signal.SIGCONT)
            return await real(envd, name, *arguments, **options)

        monkeypatch.setattr(EnvdClient, "call", call)

    return stall


@pytest.mark.parametrize("part", ["disk", "monitor"])
async def test_a_timeout_during_a_stall_is_a_fault_and_makes_no_node_and_no_score(service, root, stall, part):
    stall(part, "run")
    with pytest.raises(Unreachable, match="stood still"):
        await step(service, root, Run(run=ENDLESS, timeout=1))
    stall(part, "run")
    with pytest.raises(Unreachable, match="stood still"):
        await grade(service.context, root, Grader(run=ENDLESS, timeout=1))
    assert not service.lineage.nodes.children(root) and not service.lineage.nodes.get(root).scores


async def test_a_failed_disk_behind_a_graders_ports_gives_no_score(service, vms, root, monkeypatch):
    real = EnvdClient.call

    async def call(envd, name, /, *arguments, **options):
        if name == "run":
            [disk] = [each.disk for each in vms.pool.running if each.envd is not envd]
            disk._process.call("fail", disk._name, Unavailable("the repository is silent"))
        return await real(envd, name, *arguments, **options)

    monkeypatch.setattr(EnvdClient, "call", call)
    with pytest.raises(Unreachable, match="silent"):
        await grade(service.context, root, Grader(run="false", mode="clean", ports=[8000]))


async def test_a_stall_counts_against_all_work_that_it_overlaps_and_no_other(guest, stall):
    stall("disk", "session")
    with pytest.raises(Unreachable):
        await guest.run(Sequence(sequence=[Session(session="shell", input=ENDLESS)], timeout=1))
    stall("disk", "start", 2)
    with pytest.raises(Unreachable):
        await LoggedProcess(guest, print).run("sleep 600", 2, "")
    stall("loop", "write")
    with pytest.raises(Unreachable):
        await guest.run(Write(write={"/one": "", "/two": ""}, timeout=1))
    stall("monitor", "run")
    assert (await guest.run(Run(run="true"))).exit_code == 0
    stall("loop", "run")  # A command does not wait for the server.
    assert (await guest.run(Run(run="sleep 600", timeout=1))).timed_out
    busy = (
        "while :; do dd if=/dev/urandom of=/big bs=1M count=8 oflag=direct; dd if=/big of=/dev/null iflag=direct; done"
    )
    assert (await guest.run(Run(run=busy, timeout=3))).timed_out
    with pytest.raises(BuildFailed, match="still running"):
        await LoggedProcess(guest, print).run("sleep 600", 0.5, "")


@pytest.mark.parametrize("part", ["disk", "monitor"])
async def test_a_part_that_never_comes_back_fails_a_long_step_and_not_the_next(service, root, stall, monkeypatch, part):
    stall(part, "run", None)
    with monkeypatch.context() as patch, pytest.raises(Unreachable, match=part):
        patch.setattr(stall_watch, "_LOOK_EVERY", 0.1)
        patch.setattr(*((disk_client, "TIMEOUT", 2) if part == "disk" else (process, "TIMEOUT", 5)))
        await step(service, root, Run(run=ENDLESS, timeout=86400))
    assert (await step(service, root, Run(run="echo well"))).observation.stdout == "well\n"


async def test_a_timeout_covers_a_whole_write_and_leaves_only_whole_files(guest, monkeypatch):
    seen = await guest.run(Write(write={f"/many/{number:04}": "whole\n" for number in range(10_000)}, timeout=1))
    assert (seen.timed_out, seen.exit_code) == (True, 137)
    lines = (await guest.run(Run(run="find /many -type f -exec cat {} +"))).stdout.split()
    assert {*lines} == {"whole"} and f"the first {len(lines)} of 10000 files" in seen.stderr

    ticks = itertools.count(step=100)  # Time for one chunk.
    monkeypatch.setattr(EnvdClient, "clock", lambda _: next(ticks))
    large = Write(write={"/many/0000": "x" * 3 * CHUNK}, timeout=150)
    assert (await guest.run(Sequence(sequence=[large, Run(run="rm -r /many")]))).exit_codes == [137]
    assert (await guest.run(Run(run="cat /many/0000; ls -A /many | grep envd"))).stdout == "whole\n"


async def test_a_timeout_leaves_a_patch_undone_wherever_it_falls(guest, monkeypatch):
    look = Run(run="cd /work; find . | sort; cat old")
    await guest.run(Write(write={"/work/old": "1\n", "/work/gone": "1\n"}))
    text = "--- /dev/null\n+++ b/new/file\n@@ -0,0 +1 @@\n+1\n--- a/old\n+++ b/old\n@@ -1 +1 @@\n-1\n+2\n"
    text += "--- a/gone\n+++ /dev/null\n@@ -1 +0,0 @@\n-1\n"
    before = (await guest.run(look)).stdout

    async def patched_within(calls):
        ticks = itertools.count()
        monkeypatch.setattr(EnvdClient, "clock", lambda _: 100 * next(ticks))
        return await guest.run(Patch(patch=text, cwd="/work", timeout=100 * calls))

    for calls in itertools.count(1):
        if not (seen := await patched_within(calls)).timed_out:
            break
        assert (await guest.run(look)).stdout == before
    assert calls > 3 and seen.exit_code == 0
    assert (await guest.run(look)).stdout == ".\n./new\n./new/file\n./old\n2\n"


async def test_the_default_timeout_is_for_each_file_of_a_write(guest, monkeypatch):
    ticks, write = itertools.count(step=50), Write(write=dict.fromkeys(["/a", "/b", "/c"], ""))
    monkeypatch.setattr(EnvdClient, "clock", lambda _: next(ticks))
    assert (await guest.run(Sequence(sequence=[write]))).exit_code == 0
    assert (await guest.run(Sequence(sequence=[write], timeout=60))).timed_out
