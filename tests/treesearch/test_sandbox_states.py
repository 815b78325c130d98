"""The sandboxes' state machine, their locks and their admission."""

import asyncio
import random
from contextlib import suppress

import pytest

from treesearch.errors import Busy, Conflict, NotFound
from treesearch.lineage.sandboxes import SandboxTable
from treesearch.models.actions import Run
from treesearch.models.lifetime import SandboxOptions
from treesearch.sandboxes import SandboxSpec
from treesearch.sandboxes.state import Sandbox, SandboxVm, State
from treesearch.service import Service
from treesearch.settings import Settings

MAX_VMS = 2
IDLE = SandboxSpec(project="default", source="base", options=SandboxOptions(idle_after=0))


@pytest.fixture
async def service(tmp_path):
    async with Service.open(Settings(data_dir=tmp_path, max_vms=MAX_VMS, spare_memory_mib=0)) as service:
        yield service


async def test_a_state_changes_only_by_the_table_under_the_lock_and_if_the_work_succeeds():
    sandbox, vm = Sandbox("id", State.PAUSED, None), SandboxVm(None, None)

    def enter(*arguments):
        with sandbox.entering(*arguments):
            pass

    with pytest.raises(RuntimeError):
        enter(State.RUNNING, vm)
    async with sandbox.lock:
        for refused in (State.FROZEN, vm), (State.EVICTED,), (State.RUNNING,):
            with pytest.raises(RuntimeError):
                enter(*refused)
        with pytest.raises(KeyError), sandbox.entering(State.RUNNING, vm):
            raise KeyError
        assert (sandbox.state, sandbox.vm) == (State.PAUSED, None)
        enter(State.RUNNING, vm)
        assert (sandbox.state, sandbox.vm) == (State.RUNNING, vm)


async def test_many_verbs_at_once_on_few_vms_all_end_and_lose_nothing(service, caplog):
    sandboxes, runtime = service.sandboxes, service.sandboxes._runtime
    ids = [(await until_admitted(sandboxes.create, IDLE)).id for _ in range(2 * MAX_VMS)]
    written = {id: set() for id in ids}

    async def write(id):
        with suppress(Conflict):  # A pause cut it off, so its caller was promised nothing.
            await sandboxes.run(id, Run(run=f"echo {(word := random.randbytes(4).hex())} >> /log"))
            written[id].add(word)

    async def fork_and_delete_twice(id):
        [copy] = await sandboxes.fork(id, 1)
        outcomes = await asyncio.gather(*map(sandboxes.delete, [copy.id] * 2), return_exceptions=True)
        assert [type(each) for each in outcomes] == [type(None), NotFound]

    async def drive(id, seed):
        verbs = [write, write, sandboxes.pause, sandboxes.resume, sandboxes.checkpoint]
        for verb in random.Random(seed).sample(verbs, 4):
            await until_admitted(verb, id)
            assert len(sandboxes.open_vms()) <= MAX_VMS

    work = [drive(id, seed) for seed, id in enumerate(ids * 2)]
    async with asyncio.timeout(600):  # Only a deadlock comes near it.
        await asyncio.gather(*work, until_admitted(fork_and_delete_twice, ids[0]))
    assert any(written.values())
    for id in ids:
        seen = await until_admitted(sandboxes.run, id, Run(run="cat /log"))
        assert written[id] <= set(seen.stdout.split())
        await sandboxes.delete(id)
    assert (runtime.admission.running, runtime._sandboxes, service.context.queue.held) == ({}, {}, set())
    assert (await service.context.worker.status()).running_vms == 0
    assert not [each for each in caplog.records if each.exc_info]


async def test_deadlines_are_kept_after_the_controller_has_died(service, monkeypatch, caplog):
    died, expired = asyncio.Event(), SandboxTable.expired

    def fail_once(table):
        if not died.is_set():
            died.set()
            raise KeyError("a bug")
        return expired(table)

    monkeypatch.setattr(SandboxTable, "expired", fail_once)
    await died.wait()
    await service.sandboxes.create(
        SandboxSpec(project="default", source="base", options=SandboxOptions(timeout=0, on_timeout="delete"))
    )
    async with asyncio.timeout(120):
        while service.sandboxes.all():
            await asyncio.sleep(0.05)  # Deadlines pass by the clock, and raise no event to wait on.
    assert "LifecycleController.run failed" in caplog.text and "KeyError: 'a bug'" in caplog.text


async def until_admitted(verb, *arguments):
    """A start is refused while every holder of a VM is at work, and its caller tries again."""
    while True:
        with suppress(Busy):
            return await verb(*arguments)
        await asyncio.sleep(0.05)
