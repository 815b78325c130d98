import threading
from contextlib import suppress
from itertools import count

import numpy as np
import pytest

from tests.treesearch.algorithms.games import arithmetic, assert_counted_once, near, nim, number
from treesearch import InvalidRequest, NotFound
from treesearch.algorithms import Score, Search, beam, best_first, mcts, rollouts
from treesearch.models.grading import NoReward

CRASH = "echo c > /proc/sysrq-trigger"
NOOP = {"noop": True}


def echoes(*actions):
    return lambda node, index: actions[index] if index < len(actions) else None


def test_mcts_finds_the_only_way_in_two_moves(client):
    tree = client.tree(budget={"depth": 2})
    outcome = mcts(Search(tree, arithmetic, near(8), goal=1))
    assert (outcome.reason, [number(node) for node in outcome.best.path()]) == ("goal", [1, 4, 8])
    assert_counted_once(tree)
    assert tree.refresh().root.pending == 0


def test_mcts_finds_the_winning_move_of_two_player_nim(tree):
    outcome = mcts(Search(tree, *nim(4), parallel=2), 80, discount=-1, revisit=True, loss=-1)
    wins, loses = sorted(tree.root.children(), key=number, reverse=True)
    assert (outcome.reason, tree.root.visits, number(wins)) == ("finished", 80, 3)
    assert wins.visits > 3 * loses.visits and wins.value > 0.5 > 0 > loses.value


def test_puct_follows_the_prior_where_rewards_are_equal(tree):
    policy = echoes({"run": ":", "prior": 0.1}, {"run": "true", "prior": 0.9})
    mcts(Search(tree, policy, lambda node: Score(0, True), parallel=1), 42, rule="puct", revisit=True)
    assert [child.visits for child in tree.root.children()] == pytest.approx([4, 38], abs=1)


def test_widening_holds_back_a_policy_that_never_runs_out(tree):
    mcts(Search(tree, lambda node, index: f": {index}", lambda node: 0, parallel=1), 6, width=1, widening=0.5)
    assert len(tree.root.children()) == 3  # At 0, 2 and 5 visits.


def test_virtual_loss_sends_parallel_visits_different_ways(tree):
    mcts(Search(tree, echoes("echo 9", "echo 8"), lambda node: number(node) / 10), 2, widening=0)
    together, pending = threading.Barrier(2), []

    def policy(node, index):
        together.wait(120)
        pending.append(tree.node(tree.root.id).pending)
        together.wait(120)
        return "echo 0"

    mcts(Search(tree, policy, number, parallel=2), 4, exploration=0, widening=0)
    assert pending == [2, 2] and [child.visits for child in tree.root.children()] == [2, 2]


def test_a_wider_beam_escapes_a_greedy_choice_and_losers_are_pruned(client):
    scores = {4: 0.6, 2: 0.5, 5: 1}  # 5 is 2 + 3, and two moves away by no other way.
    found = {}
    for width in (1, 2):
        tree = client.tree(budget={"depth": 2})
        outcome = beam(Search(tree, arithmetic, lambda node: scores.get(number(node), 0)), width, branching=2)
        found[width] = outcome.reason, outcome.best.read("/n")
        assert_counted_once(tree)
    assert found == {1: ("depth", b"4\n"), 2: ("depth", b"5\n")}
    assert sorted(number(node) for node in tree.nodes() if node.state == "pruned") == [7, 8]
    again = beam(Search(tree, None, None), 2, branching=2)
    assert again.best == outcome.best and tree.spent.nodes == 6


def test_best_first_goes_straight_to_the_goal(tree):
    outcome = best_first(Search(tree, arithmetic, near(10), parallel=1, goal=1), branching=3)
    assert [number(node) for node in tree.nodes()] == [1, 4, 7, 10] and outcome.reason == "goal"


def test_rollouts_share_a_prefix_and_count_once_at_their_ends(tree):
    [prefix] = tree.root.expand(["echo 5 >/n"])
    for _ in range(2):
        outcome = rollouts(Search(tree, arithmetic, near(10), start=prefix), 3, length=2)
        ends = {number(leaf): leaf.terminal for leaf in outcome.leaves}
        assert ends == {11: "truncated", 10: "terminated", 7: "truncated"}
        assert (prefix.refresh().visits, prefix.value) == (3, pytest.approx((1 / 2 + 1 + 1 / 4) / 3))


def test_a_spent_budget_is_named_and_a_larger_one_goes_on(client):
    tree, asked = client.tree(budget={"nodes": 2}), []

    def policy(node, index):
        asked.append(index)
        return {"run": f"echo {index}", "cost": 1}

    search = Search(tree, policy, number)
    assert mcts(search).reason == "nodes" and tree.refresh().spent.nodes == 2
    asked.clear()
    assert [algorithm(search).reason for algorithm in (mcts, beam, best_first)] == ["nodes"] * 3 and not asked
    tree.update(budget={"cost": 3})
    assert best_first(Search(tree, policy, number, parallel=1)).reason == "cost" and tree.spent.nodes == 3
    assert_counted_once(tree)


def test_a_guest_that_dies_is_no_reward(tree):
    outcome = mcts(Search(tree, echoes(CRASH, "echo 1"), lambda node: Score(1, terminal=True)))
    assert (outcome.reason, len(outcome.faults)) == ("exhausted", 1)
    assert (tree.refresh().root.visits, tree.root.value, tree.root.pending) == (1, 1, 0)


def test_a_grader_that_leaves_no_score_is_no_reward(tree):
    search = Search(tree, echoes("true"), lambda node: node.grade("true", reward_file="/none").reward)
    assert [len(mcts(search).faults) for _ in range(2)] == [1, 0]
    [child] = tree.root.children()
    assert (child.terminal, child.reward, tree.root.visits) == ("errored", None, 0)


def test_an_episode_whose_grader_failed_is_played_to_its_end_next_time(tree):
    def broken(node):
        raise NoReward("no score")

    assert len(rollouts(Search(tree, arithmetic, broken), 1, length=2).faults) == 1
    [leaf] = rollouts(Search(tree, arithmetic, near(100)), 1, length=2).leaves
    assert [node.terminal for node in leaf.path()] == [None, None, "truncated"]


def test_a_step_that_outlasts_its_lease_is_still_searched_below(client, monkeypatch):
    turns = count()
    search = Search(client.tree(budget={"depth": 2}), lambda node, index: None if index else "true", lambda node: 0)
    monkeypatch.setattr("treesearch.Node.lease", lambda node: f"expired{next(turns)}")
    assert (mcts(search).reason, len(search.nodes)) == ("depth", 2)


def test_a_failing_scorer_stops_the_search_and_its_node_is_scored_next_time(client, tree):
    for scorer, error in [
        (lambda node: client.node("none"), NotFound),
        (lambda node: float("nan"), InvalidRequest),
        (lambda node: "1", InvalidRequest),
    ]:
        with pytest.raises(error):
            mcts(Search(tree, echoes("echo 7"), scorer), 1)
        assert (tree.refresh().root.visits, tree.root.pending, tree.best) == (0, 0, None)
    assert mcts(Search(tree, None, number), 1).best.reward == 7


def test_a_step_that_a_dead_trainer_left_in_flight_is_adopted(tree):
    def policy(node, index):
        node.expand([{"run": "echo 1", "key": f"{node.id}/{index}"}])
        return "echo 2"

    assert mcts(Search(tree, policy, number), 1).best.reward == 1
    assert_counted_once(tree)


def test_settings_that_make_no_sense_are_refused(client, tree):
    search = Search(tree, arithmetic, number)
    for call in (
        lambda: Search(tree, arithmetic, number, parallel=0),
        lambda: Search(tree, arithmetic, number, start=client.tree().root),
        lambda: mcts(search, rule="ucb"),
        lambda: mcts(search, revisit=True),
        lambda: beam(search, 0),
        lambda: rollouts(search, length=0),
    ):
        with pytest.raises(InvalidRequest):
            call()


def test_an_action_that_is_refused_is_one_fault(tree):
    outcome = rollouts(Search(tree, echoes(NOOP, "echo a\0b", NOOP), lambda node: 1), 3, length=1)
    assert (len(outcome.leaves), [*map(type, outcome.faults)]) == (2, [InvalidRequest])
    with pytest.raises(InvalidRequest, match="not int"):  # A policy that is never right still ends the search.
        mcts(Search(tree, lambda node, index: 7, lambda node: 1))


@pytest.mark.parametrize("reason", ["goal", "stopped"])
@pytest.mark.parametrize("algorithm", [mcts, beam, best_first, rollouts])
def test_a_search_that_ends_does_not_wait_for_its_policy(tree, algorithm, reason):
    thinking, released = threading.Event(), threading.Event()

    def policy(node, index):
        if (node.depth, index) == (0, 0):
            assert thinking.wait(120)
        else:
            thinking.set()
            released.wait()
        return NOOP

    stop = (lambda node: search.stop()) if reason == "stopped" else None
    search = Search(tree, policy, lambda node: 1, goal=1 if reason == "goal" else None, on_node=stop)
    try:
        assert algorithm(search).reason == reason
    finally:
        released.set()
    assert (tree.refresh().spent.nodes, tree.root.pending) == (1, 0)


def test_steps_that_the_goal_cut_short_are_not_faults_in_a_row(tree):
    thinking, grading, released = threading.Barrier(13), threading.Event(), threading.Event()

    def policy(node, index):
        thinking.wait(120)
        if index > 1:
            released.wait()
        return NOOP | {"metadata": {"index": index}}

    def scorer(node):
        if node.metadata["index"]:
            assert grading.wait(120)
            return 1
        grading.set()
        assert others_ended.wait(120)
        raise NoReward("no score")

    def play():
        for index in range(13):
            search.jobs.start(search.step, tree.root, index)
        for _ in range(12):
            with suppress(Exception):
                search.jobs.wait()
        others_ended.set()
        return "finished"

    search, others_ended = Search(tree, policy, scorer, goal=1, parallel=16), threading.Event()
    outcome = search.run(play)
    released.set()
    assert (outcome.reason, [*map(type, outcome.faults)]) == ("goal", [NoReward])


def test_a_stopped_search_can_be_run_again(tree):
    search = Search(tree, echoes(NOOP), lambda node: Score(1, True))
    search.stop()
    assert mcts(search, 5, revisit=True).reason == "stopped" and tree.spent.nodes == 0
    assert mcts(search, 5, revisit=True).reason == "finished" and tree.root.visits == 5


def test_numpy_numbers_are_numbers(client):
    tree = client.tree(budget={"nodes": np.int64(3)})
    action = NOOP | {"prior": np.float32(0.5), "cost": np.int32(2), "metadata": {"logprobs": np.array([-0.5, -1])}}
    scores = iter(
        [np.bool_(False), np.array([0.5]), Score(np.float16(0.25), np.bool_(True), scores={"n": np.uint8(3)})]
    )
    mcts(Search(tree, lambda node, index: action, lambda node: next(scores), parallel=1), discount=np.float32(1))
    *_, last = nodes = list(tree.nodes())
    assert [node.reward for node in nodes] == [None, 0, 0.5, 0.25] and tree.spent.cost == 6
    assert (last.terminal, last.scores, last.metadata) == ("terminated", {"n": 3}, {"logprobs": [-0.5, -1]})
    assert last.backup(np.float32(0.75)).value == 0.5
