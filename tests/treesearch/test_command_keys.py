"""The key of a sandbox's command lasts as long as the command's effects."""

import asyncio
import os

import pytest

import treesearch
from tests.servers import cli
from tests.witness import LOOK, after, bump, started
from treesearch.lineage.command_keys import MAX_KEYS, MAX_RESULT_BYTES
from treesearch.models.actions import MAX_OUTPUT, Observation, Run
from treesearch.sandboxes import SandboxSpec
from treesearch.service import Service
from treesearch.settings import Settings

pytestmark = pytest.mark.slow


def test_keys_outlast_a_pause_and_a_restart_but_not_a_rollback_or_a_crash(server):
    client = server.start()
    parent = started(client.tree().root)
    [box] = parent.branch(key="mine")

    def retried(*steps):
        """Each is told what it was told at first, and the sandbox has done each once."""
        for count, step in enumerate(steps, 1):
            assert box.run(bump(step), key=f"k{step}").stdout == after(*steps[:count])
        assert box.run(LOOK).stdout == after(*steps)

    retried(1)
    first = box.checkpoint()
    retried(1, 2)
    box.pause()
    retried(1, 2, 3)
    server.stop()

    client = server.start()
    told = cli("branch", parent.id, "--key", "mine", client=client)
    assert box.id in told.stdout and client.sandboxes() == [box], told.stderr
    box = client.sandbox(box.id)
    retried(1, 2, 3)
    with pytest.raises(treesearch.Conflict, match="another action"):
        box.run(bump(9), key="k1")
    box.rollback(first)
    retried(1, 3)
    server.kill()

    box = server.start().sandbox(box.id)
    assert box.run(LOOK).stdout == after(1)
    retried(1, 3)


async def test_keys_outlast_an_eviction_within_their_limits(tmp_path):
    async with Service.open(Settings(data_dir=tmp_path, spare_memory_mib=1 << 30)) as service:
        sandboxes, count = service.sandboxes, Run(run="echo >> /count; wc -l < /count", key="count")
        id = (await sandboxes.create(SandboxSpec(project="default", source="base"))).id
        assert (await sandboxes.run(id, count)).stdout == "1\n"
        await sandboxes.update(id, idle_after=0)
        async with asyncio.timeout(120):
            while not sandboxes.get(id).evicted:
                await asyncio.sleep(0.05)
        await sandboxes.update(id, idle_after=None)
        assert (await sandboxes.run(id, count)).stdout == "1\n"

        async def pretend(actions, stdout):
            async with sandboxes.guest(id) as guest:
                for action in actions:
                    await sandboxes.history(id, guest).keyed.record(
                        action, asyncio.sleep(0, Observation(stdout=stdout))
                    )

        large = [Run(run="large", key=f"large {at}") for at in range(2 * MAX_RESULT_BYTES // MAX_OUTPUT + 1)]
        await pretend(large, output := os.urandom(MAX_OUTPUT // 2).hex())
        for _ in "in memory", "stored":
            assert (await sandboxes.run(id, large[-1])).stdout == output
            with pytest.raises(treesearch.Conflict, match="no longer kept"):
                await sandboxes.run(id, large[0])
            await sandboxes.checkpoint(id)
        await pretend([Run(run="large", key="later")], output)
        await pretend([Run(run="small", key=f"small {at}") for at in range(MAX_KEYS - len(large) - 2)], "")
        await sandboxes.checkpoint(id)
        with pytest.raises(treesearch.Conflict, match="no longer kept"):
            await sandboxes.run(id, count)
        await pretend([Run(run="small", key="one too many")], "")
        await sandboxes.checkpoint(id)
        assert (await sandboxes.run(id, count)).stdout == "2\n"
