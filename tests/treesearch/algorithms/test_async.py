"""The algorithms under `AsyncClient`, and nodes in other processes."""

import asyncio
import multiprocessing
import pickle
import threading
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from operator import methodcaller

import pytest

from tests.api.test_runs import write_task
from tests.scripted import block, completion, scripted_model
from tests.treesearch.algorithms.games import arithmetic, assert_counted_once, near, number
from treesearch import AsyncClient, InvalidRequest, Node, NoReward, Task
from treesearch.algorithms import Search, beam, best_first, mcts, rollouts, tree_rollouts
from treesearch.algorithms.chat import ChatPolicy

NOOP = {"noop": True}


@pytest.fixture
async def awaited(client):
    async with AsyncClient(client.url, client.api_key) as awaited:
        yield awaited


@pytest.mark.parametrize("algorithm", [mcts, partial(beam, width=2, branching=2), best_first])
async def test_each_algorithm_finds_the_goal(client, awaited, algorithm):
    async def policy(node, index):
        assert (await node.path())[-1] == node
        return arithmetic(node, index)

    async def scorer(node):
        assert int(await node.read("/n")) == number(node)
        return near(8)(node)

    async def on_node(node):
        seen.append(node.id)

    tree, seen = await awaited.tree(budget={"depth": 2}), []
    outcome = await algorithm(Search(tree, policy, scorer, goal=1, parallel=2, on_node=on_node))
    assert (outcome.reason, [number(node) for node in await outcome.best.path()]) == ("goal", [1, 4, 8])
    assert len(set(seen)) == len(seen) == tree.spent.nodes
    assert_counted_once(client.get_tree(tree.id))


async def test_hundreds_of_episodes_share_one_event_loop(awaited):
    together, threads = asyncio.Barrier(240), set()

    async def policy(node, index):
        threads.add(threading.active_count())
        if not node.depth:
            await together.wait()
        return NOOP

    async def play():
        search = Search(await awaited.tree(), policy, lambda node: 1, parallel=80)
        return await tree_rollouts(search, chains=80, forks=10, length=2, score_steps=False)

    before = threading.active_count()
    outcomes = await asyncio.gather(play(), play(), play())
    assert [len(outcome.leaves) for outcome in outcomes] == [90] * 3 and max(threads) < before + 10


async def test_cancelling_a_search_cancels_its_policy_its_steps_and_its_leases_and_no_others(client, awaited):
    thinking, cancelled, release = asyncio.Event(), [], asyncio.Event()

    async def policy(node, index):
        if index == 0:
            return "sleep 600"
        try:
            thinking.set()
            await asyncio.Future()
        finally:
            cancelled.append(index)

    async def patient(node, index):
        await release.wait()
        return NOOP

    tree, tasks = await awaited.tree(), asyncio.all_tasks()
    other = asyncio.create_task(rollouts(Search(await awaited.tree(), patient, lambda node: 1), 1, length=1))
    search = asyncio.create_task(mcts(Search(tree, policy, lambda node: 0, parallel=2)))
    await thinking.wait()
    while not (await awaited.server())["running_vms"]:
        assert not search.done()
    search.cancel()
    with pytest.raises(asyncio.CancelledError):
        await search
    assert cancelled == [1] and (await tree.refresh()).root.pending == 0
    release.set()
    assert len((await other).leaves) == 1 and asyncio.all_tasks() <= tasks

    # A step that ran on would hold this key for ten minutes, and then be adopted.
    [leaf] = (await rollouts(Search(tree, lambda node, index: "echo 5", number), 1, length=1)).leaves
    assert (leaf.key, leaf.reward) == (f"{tree.root.id}/0", 5)


@pytest.mark.parametrize("call", ["lease", "release"])
async def test_a_cancellation_in_the_middle_of_a_call_leaves_no_lease(awaited, monkeypatch, call):
    tree, real = await awaited.tree(), getattr(Node, call)

    async def cancelling(node, *arguments):
        result = await real(node) if call == "lease" else None
        search.cancel()
        await asyncio.sleep(0)
        return result or await real(node, *arguments)

    monkeypatch.setattr(Node, call, cancelling)
    search = asyncio.create_task(mcts(Search(tree, lambda node, index: None, number, parallel=1)))
    with pytest.raises(asyncio.CancelledError):
        await search
    assert (await tree.refresh()).root.pending == 0


def test_under_client_what_on_node_returns_is_ignored(tree):
    loop = asyncio.new_event_loop()
    search = Search(tree, lambda node, index: NOOP, lambda node: 0, on_node=lambda node: loop.create_future())
    assert mcts(search, 1).reason == "finished"
    loop.close()


async def test_the_goal_cancels_a_policy_that_still_thinks_and_faults_are_set_aside(awaited):
    cancelled, failed = asyncio.Event(), asyncio.Event()

    async def policy(node, index):
        try:
            await {0: failed.wait, 1: asyncio.Future}.get(index, partial(asyncio.sleep, 0))()
        except asyncio.CancelledError:
            cancelled.set()
            raise
        return NOOP | {"metadata": {"index": index}}

    async def scorer(node):
        if node.metadata["index"]:
            failed.set()
            raise NoReward("no score")
        return 1

    outcome = await rollouts(Search(await awaited.tree(), policy, scorer, goal=1), 3, length=1)
    assert (outcome.reason, [*map(type, outcome.faults)], cancelled.is_set()) == ("goal", [NoReward], True)


async def test_a_task_and_a_chat_policy_are_awaited(awaited, tmp_path):
    write_task(tmp_path, "made")
    task = Task(tmp_path / "made", template="base")
    with scripted_model() as model:
        model.answer = lambda body: block("touch /made") if len(body["messages"]) > 2 else completion("ls -l")
        policy, tree = ChatPolicy(model.url, "m", task.instruction), await task.tree(awaited)
        outcome = await rollouts(Search(tree, policy, task.scorer), 2)
    assert [(leaf.depth, leaf.reward) for leaf in outcome.leaves] == [(2, 1)] * 2
    assert (await task.baseline(tree)).reward == 0 and len(await policy.messages(outcome.best)) == 6
    with pytest.raises(InvalidRequest, match="checked with `Client`"):
        task.check(awaited)


async def test_the_two_kinds_of_client_are_not_mixed(awaited, tree):
    async def policy(node, index):
        return NOOP

    with pytest.raises(InvalidRequest, match="needs a tree from `AsyncClient`"):
        Search(tree, policy, number)
    with pytest.raises(InvalidRequest, match="both"):
        Search(await awaited.get_tree(tree.id), policy, number, start=tree.root)


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_nodes_and_tasks_can_be_sent_to_worker_processes(client, tmp_path, method):
    write_task(tmp_path, "made")
    task = Task(tmp_path / "made", template="base")
    tree = task.tree(client)
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as workers:
        [child] = workers.submit(methodcaller("expand", ["touch /made"]), tree.root).result()
        assert workers.submit(task.scorer, child).result().reward == 1
        assert workers.submit(methodcaller("refresh"), tree).result().spent.nodes == 1
    assert child.read("/made") == b"" and tree.root.children() == [child]


async def test_a_node_from_the_async_client_stays_async(awaited):
    root = (await awaited.tree()).root
    assert await pickle.loads(pickle.dumps(root)).path() == [root]
