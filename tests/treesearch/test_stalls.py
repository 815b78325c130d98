"""Parts of a real service are stopped under a guest. The time that this takes is never the agent's."""

import asyncio
import os
import signal

import pytest

from tests.servers import wait_for_exit
from treesearch.models.actions import Run
from treesearch.models.requests import OpenTree
from treesearch.service import Service
from treesearch.settings import Settings
from vmm.instance import Instance


@pytest.fixture(scope="module")
async def service(tmp_path_factory):
    async with Service.open(Settings(data_dir=tmp_path_factory.mktemp("data"))) as service:
        yield service


@pytest.fixture(scope="module")
def vms(service):
    return service.context.worker.vms


@pytest.fixture
async def root(service):
    return (await service.trees.open(OpenTree())).root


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
    for image in vms.pool._prewarm.images:
        vms.pool._prewarm.refill(image)
    spares = await asyncio.gather(*(each for waiting in vms.pool._prewarm._waiting.values() for each in waiting))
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
