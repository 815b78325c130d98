"""Whose turn it is for a VM, and which sandbox makes room. No guest runs."""

import asyncio
from types import SimpleNamespace

import pytest

from treesearch import Busy
from treesearch.sandboxes.admission import SandboxAdmission
from treesearch.sandboxes.state import Sandbox, SandboxVm, State
from treesearch.vm_queue import Ticket, VmQueue

LONG = 1000
"""Seconds, by which a test moves a time into the past."""


@pytest.fixture
async def lab():
    """`ask` queues for slots, and `end` releases them. `order` has the tickets that were served."""
    lab, tasks = SimpleNamespace(max_vms=2, quotas={}, order=[]), {}
    lab.queue = VmQueue(lambda: lab.max_vms, lab.quotas.get, wait_seconds=600)
    lab.admission = SandboxAdmission(SimpleNamespace(queue=lab.queue, worker=SimpleNamespace(vms=lab)))

    async def take(ticket):
        await lab.queue.take(ticket)
        lab.order.append(ticket)

    async def ask(*arguments, **options):
        ticket = Ticket(*arguments, **options)
        tasks[ticket] = asyncio.create_task(take(ticket))
        await asyncio.sleep(0)
        return ticket

    async def end(ticket):
        lab.queue.release(ticket)
        await asyncio.sleep(0)

    async def sandbox(project, tree, quiet=LONG, idle_after=None):
        box = Sandbox(tree, State.STARTING, None)
        with lab.admission.admitting(box, project):
            box.state, box.vm = State.RUNNING, SandboxVm(None, idle_after, await ask(project, tree, for_sandbox=True))
        box.vm.used -= quiet
        return box

    lab.ask, lab.end, lab.sandbox, lab.tasks = ask, end, sandbox, tasks
    lab.leaving = lambda: lab.admission.in_the_way(lab.admission.unlocked())
    yield lab
    for task in tasks.values():
        task.cancel()
    await asyncio.gather(*tasks.values(), return_exceptions=True)
    assert not lab.queue.waiting


async def test_projects_take_turns_and_then_their_trees(lab):
    lab.max_vms = 1
    for project, tree, count in ("p", "a", 45), ("p", "b", 2), ("p", "c", 1), ("q", "z", 3):
        for _ in range(count):
            await lab.ask(project, tree)
    for _ in range(9):
        await lab.end(lab.order[-1])
    assert "".join(ticket.tree for ticket in lab.order) == "aazbzczaba"


async def test_a_project_at_its_quota_blocks_no_other_and_a_raised_limit_is_noticed(lab):
    lab.max_vms, lab.quotas["p"] = 3, 1
    first, second, _ = [await lab.ask("p", "a") for _ in range(3)]
    others = [await lab.ask("q", "z") for _ in range(2)]
    assert lab.order == [first, *others]
    lab.max_vms, lab.quotas["p"] = 4, 2
    await lab.tasks[second]
    assert lab.queue.held == {first, second, *others}


async def test_a_pair_takes_two_slots_and_is_not_starved(lab):
    one, two, pair, later = [await lab.ask("p", tree, count) for tree, count in zip("aaba", (1, 1, 2, 1), strict=True)]
    await lab.end(one)
    assert lab.queue.held == {two}
    await lab.end(two)
    assert lab.queue.held == {pair}
    lab.queue.release(pair, keep=1)
    assert lab.queue.held == {pair, later}


async def test_a_pair_behind_long_work_lets_others_by_and_then_waits_for_them(lab):
    (long := await lab.ask("p", "a")).since -= LONG
    pair, quick, last = await lab.ask("p", "b", 2), await lab.ask("p", "c"), await lab.ask("p", "c")
    assert lab.queue.held == {long, quick}
    pair.overtaken, quick.since = pair.overtaken - LONG, quick.since - LONG
    await lab.end(long)
    assert lab.queue.held == {quick}
    await lab.end(quick)
    assert lab.queue.held == {pair} and not last.granted.is_set()


async def test_under_a_limit_of_one_a_pair_runs_alone(lab):
    lab.max_vms, lab.quotas["p"] = 3, 1
    one, pair = await lab.ask("p", "a"), await lab.ask("p", "b", 2)
    await lab.end(one)
    await lab.ask("p", "a")
    other, _ = await lab.ask("q", "z"), await lab.ask("q", "z")
    assert lab.queue.held == {pair, other}


async def test_a_wait_that_ends_in_any_way_keeps_no_slot(lab):
    first, second, waiting, granted, last = [await lab.ask("p", "a") for _ in range(5)]
    lab.tasks[waiting].cancel()
    await asyncio.wait([lab.tasks[waiting]])
    lab.queue.release(first)
    lab.tasks[granted].cancel()
    await lab.tasks[last]
    assert lab.queue.held == {second, last}

    queue = VmQueue(lambda: 2, lambda _: 1, wait_seconds=0.01)
    async with queue.holding(Ticket("p")):
        with pytest.raises(Busy, match="the max_vms of project 'p'"):
            await queue.take(Ticket("p"))
    assert not (queue.held or queue.waiting)


async def test_a_borrowed_slot_is_a_spare_one_and_goes_to_whoever_needs_it(lab):
    async def borrow():
        with lab.queue.borrowing(Ticket("a")):
            await asyncio.Event().wait()

    borrower, lab.quotas["b"] = asyncio.create_task(borrow()), 1
    await lab.ask("b")
    with pytest.raises(Busy, match="spare"):
        await borrow()
    await lab.ask("b")  # It waits for its own quota.
    assert not borrower.cancelling()
    ticket = await lab.ask("c")
    with pytest.raises(Busy, match="other work"):
        await borrower
    assert ticket in lab.queue.held


async def test_one_sandbox_leaves_and_only_if_it_waits(lab):
    serving, quiet = await lab.sandbox("p", "a"), await lab.sandbox("p", "b", quiet=-LONG)
    serving.vm.requests = 1
    await lab.ask("p", "c")
    assert lab.leaving() is None
    quiet.vm.used -= 2 * LONG
    assert lab.leaving() is quiet
    serving.vm.requests = 0
    assert lab.leaving() is None


async def test_a_sandbox_that_is_never_quiet_leaves_once_it_has_had_its_turn(lab):
    lab.max_vms = 1
    box = await lab.sandbox("p", "a", quiet=-LONG)
    (await lab.ask("p", "b")).since -= LONG
    assert lab.leaving() is None
    box.vm.ticket.since -= LONG
    assert lab.leaving() is box


@pytest.mark.parametrize(
    ("running", "waiting", "leaves"),
    [("pb", "pb", False), ("qz", "qy", False), ("pb", "pc", True), ("pb", "qz", True), ("pa", "pa", True)],
)
async def test_running_work_is_waited_for_and_a_backlog_displaces_no_stranger(lab, running, waiting, leaves):
    box = await lab.sandbox("p", "a")
    await lab.ask(*running)
    waiter = await lab.ask(*waiting)
    assert lab.leaving() is None
    waiter.since -= LONG
    assert lab.leaving() is (box if leaves else None)


async def test_a_quota_refuses_and_displaces_only_its_own_sandboxes(lab):
    lab.max_vms, lab.quotas["p"] = 3, 1
    await lab.sandbox("q", "z", quiet=2 * LONG)
    own = await lab.sandbox("p", "a")
    with pytest.raises(Busy, match="project 'p'"):
        await lab.sandbox("p", "a")
    await lab.ask("p", "a")
    assert lab.leaving() is own


async def test_a_start_waits_for_an_idle_sandbox_that_is_locked(lab):
    lab.max_vms = 1
    idle = await lab.sandbox("p", "a", idle_after=0)
    async with idle.lock:
        await lab.sandbox("p", "b")
        assert lab.leaving() is None
    assert lab.leaving() is idle
