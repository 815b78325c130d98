import asyncio
import gc

import anyio
import pytest

from storage.concurrency import BackgroundTasks, Interruptible, KeyedLock, gather_all, uncancellable


async def fail():
    raise KeyError("gone")


@pytest.mark.parametrize("ours", [True, False])
async def test_only_our_shield_holds_against_a_native_cancel(ours):
    began, go_on, ended = asyncio.Event(), asyncio.Event(), []

    async def work():
        began.set()
        await go_on.wait()
        ended.append(True)

    async def in_shielded_scope():
        with anyio.CancelScope(shield=True):
            await work()

    task = asyncio.create_task(uncancellable(work()) if ours else in_shielded_scope())
    await began.wait()
    task.cancel()
    go_on.set()
    await asyncio.wait([task])
    assert task.cancelled() and bool(ended) == ours


async def test_a_loop_that_dies_is_logged_and_started_again_until_shutdown(caplog):
    background, runs, third = BackgroundTasks(), [], asyncio.Event()

    async def loop():
        runs.append(True)
        if len(runs) < 3:
            await fail()
        third.set()
        await asyncio.Event().wait()

    task = background.supervise(loop, pause=0)
    await third.wait()
    assert [(each.levelname, each.exc_info[0]) for each in caplog.records] == [("ERROR", KeyError)] * 2
    await background.drain(cancel=True)
    assert task.cancelled() and len(runs) == 3 and not background


async def test_a_task_that_fails_is_logged_unless_its_caller_hears_of_it(caplog):
    background = BackgroundTasks()
    with pytest.raises(KeyError):
        await background.start(fail(), awaited=True)
    await asyncio.wait([background.start(fail(), awaited=True)])  # This caller has lost interest.
    gc.collect()
    assert not caplog.records
    background.start(fail())
    await background.drain()
    assert caplog.messages == ["fail failed"] and "KeyError: 'gone'" in caplog.text


async def test_gather_all_raises_the_bare_error_once_nothing_runs():
    async def slow():
        for _ in range(10):
            await asyncio.sleep(0)
        return 1

    sibling = asyncio.create_task(slow())
    with pytest.raises(KeyError):
        await gather_all(fail(), sibling)
    assert sibling.result() == 1
    assert await gather_all(slow(), asyncio.sleep(0, returned := KeyError())) == [1, returned]


async def test_a_keyed_lock_excludes_only_its_own_key():
    locks = KeyedLock()
    async with locks["a"]:
        assert locks["a"].locked() and not locks["b"].locked()
    assert not locks["a"].locked()


@pytest.mark.parametrize(("also_cancelled", "raised"), [(False, KeyError), (True, asyncio.CancelledError)])
async def test_an_interruption_becomes_its_error_but_hides_no_cancellation(also_cancelled, raised):
    blocks, entered = Interruptible(), asyncio.Event()

    async def work():
        with blocks.under("outer"), blocks.under("inner"):
            entered.set()
            await asyncio.Event().wait()

    task = asyncio.create_task(work())
    await entered.wait()
    blocks.interrupt(["outer", "inner", "neither"], KeyError())
    if also_cancelled:
        task.cancel()
    with pytest.raises(raised):
        await task
    assert task.cancelling() == also_cancelled
