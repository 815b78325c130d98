"""The queue for VMs, with real guests."""

import asyncio
from contextlib import AsyncExitStack

import pytest

from treesearch.models.requests import OpenTree
from treesearch.sandboxes import SandboxSpec
from treesearch.service import Service
from treesearch.settings import Settings


async def until(condition):
    async with asyncio.timeout(300):
        while not condition():
            await asyncio.sleep(0.01)


async def test_a_sandbox_that_waits_for_a_vm_can_be_cancelled_and_leaves_nothing(tmp_path):
    async with Service.open(Settings(data_dir=tmp_path, max_vms=2)) as service, AsyncExitStack() as held:
        sandboxes, tree = service.sandboxes, await service.trees.open("default", OpenTree())
        [paused] = await sandboxes.branch(tree.root, 1)
        await sandboxes.pause(paused.id)

        async def cancelled(call, when=lambda: sandboxes._runtime.slots.holders):
            task = asyncio.create_task(call)
            await until(when)
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            assert [(row.id, row.paused_by_user) for row in sandboxes.all()] == [(paused.id, True)]
            assert not (sandboxes._runtime.slots.holders or service.context.prune_protected)

        await held.enter_async_context(service.context.fork(tree.root))
        await cancelled(sandboxes.branch(tree.root, 2), when=sandboxes.open_vms)
        await held.enter_async_context(service.context.fork(tree.root))
        await cancelled(sandboxes.create(SandboxSpec(project="default", source="base")))
        await cancelled(sandboxes.resume(paused.id))
        await cancelled(sandboxes.fork(paused.id, 2))
        await held.aclose()
        assert (await service.context.worker.status()).running_vms == 0
        assert [each.id for each in await service.trees.all("default")] == [tree.id]
