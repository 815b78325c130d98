from collections import Counter

import pytest

from treesearch import InvalidRequest, NoReward
from treesearch.algorithms import Score, Search, tree_rollouts


class Counting:
    """Each step samples ten tokens. Those at depth 3 are the least certain, and then those at depth 1 and 4."""

    def __init__(self, fails_at=None):
        self.calls, self.fails_at = [], fails_at

    def __call__(self, node, index):
        if len(self.calls) == self.fails_at:
            raise KeyError("the trainer dies")
        self.calls.append((node.id, index))
        logprob = {0: -2, 2: -3, 3: -1}.get(node.depth, -0.5)
        tokens = {"kept": 0, "prompt_ids": [1], "completion_ids": [2] * 10, "logprobs": [logprob] * 10}
        return {"noop": True, "metadata": {"tokens": tokens}}


def fork_depths(tree):
    marks = [(node.metadata.get("rollout", {}), node.depth - 1) for node in tree.nodes()]
    return {(mark["chain"], mark["fork"]): depth for mark, depth in marks if "fork" in mark}


def test_forks_go_on_from_the_live_state_of_inner_nodes(tree):
    def policy(node, index):
        return {"session": "shell", "input": f"path+={index}; echo $path"}

    outcome = tree_rollouts(Search(tree, policy, lambda node: 0), chains=2, forks=3, length=2)
    assert sorted(leaf.observation.stdout for leaf in outcome.leaves) == ["00\n", "01\n", "02\n", "10\n", "11\n"]
    assert {leaf.terminal for leaf in outcome.leaves} == {"truncated"} and tree.root.visits == 5
    assert (outcome.reason, outcome.steps, outcome.saved_steps, outcome.tokens) == ("finished", 7, 3, 0)


def test_forks_by_entropy_sample_the_least_certain_inner_steps_again(tree):
    outcome = tree_rollouts(Search(tree, Counting(), lambda node: 0), chains=1, forks=4, length=4, at="entropy")
    assert fork_depths(tree) == {(0, 0): 2, (0, 1): 3, (0, 2): 1, (0, 3): 2}
    assert (outcome.steps, outcome.saved_steps) == (4 + 2 + 1 + 3 + 2, 2 + 3 + 1 + 2)
    assert (outcome.tokens, outcome.saved_tokens) == (120, 80)


def test_random_forks_reach_every_inner_node_and_no_other(tree):
    tree_rollouts(Search(tree, Counting(), lambda node: 0, parallel=8), chains=1, forks=40, length=3)
    assert set(fork_depths(tree).values()) == {1, 2}


def test_a_function_chooses_and_a_chain_of_one_step_forks_at_the_start(client):
    tree, seen = client.tree(), []
    [start] = tree.root.expand([{"noop": True}])

    def at(chain, fork):
        seen.append([node.depth for node in chain])
        return chain[fork]

    outcome = tree_rollouts(Search(tree, Counting(), lambda node: 0, start=start), chains=2, forks=3, length=2, at=at)
    assert seen == [[1, 2, 3]] * 3 and fork_depths(tree) == {(0, 0): 1, (0, 1): 2, (1, 0): 1}
    assert len(outcome.leaves) == 5

    short = client.tree()
    assert len(tree_rollouts(Search(short, Counting(), lambda node: Score(0, True)), chains=2, forks=3).leaves) == 5
    assert sorted(node.key for node in short.root.children()) == [f"{short.root.id}/{index}" for index in range(5)]
    assert len(tree_rollouts(Search(short, Counting(), lambda node: Score(0, True)), chains=3, forks=3).leaves) == 7


def test_a_fork_that_a_dead_trainer_left_under_way_is_adopted(client):
    for _ in range(3):
        tree, asked = client.tree(), []

        def dies(node, index, asked=asked):
            if index:
                asked.append(node)
                raise KeyError("the trainer dies")
            return {"noop": True}

        def late(node, index, asked=asked):
            mark = {"rollout": {"chain": 0, "fork": 0}}
            asked[0].expand([{"noop": True, "key": f"{asked[0].id}/1", "metadata": mark}])
            return {"noop": True}

        with pytest.raises(KeyError):
            tree_rollouts(Search(tree, dies, lambda node: 0), chains=1, forks=1, length=8)
        tree_rollouts(Search(tree, late, lambda node: 0), chains=1, forks=1, length=8)
        assert sum("fork" in node.metadata.get("rollout", ()) for node in tree.nodes()) == 1


@pytest.mark.parametrize("score_steps", [True, False])
@pytest.mark.parametrize("fails_at", [2, 7, 9])
def test_it_resumes_without_resampling(tree, fails_at, score_steps):
    options = {"chains": 2, "forks": 4, "length": 3, "score_steps": score_steps}
    first, second = Counting(fails_at), Counting()
    with pytest.raises(KeyError):
        tree_rollouts(Search(tree, first, lambda node: 1, parallel=1), **options)
    outcome = tree_rollouts(Search(tree, second, lambda node: 1), **options)
    assert len(outcome.leaves) == tree.root.visits == 6 and len(fork_depths(tree)) == 4
    assert len({*first.calls, *second.calls}) == len(first.calls + second.calls) == outcome.steps == tree.spent.nodes
    again = tree_rollouts(Search(tree, None, None), **options)
    assert (set(again.leaves), again.saved_tokens) == (set(outcome.leaves), outcome.saved_tokens)
    assert len(tree_rollouts(Search(tree, second, lambda node: 1), **options | {"forks": 5}).leaves) == 7


def test_only_the_ends_need_be_scored(tree):
    def policy(node, index):
        return {"noop": True, "metadata": {"ending": "terminated"} if index == 1 else {}}

    scored = []
    search = Search(tree, policy, lambda node: scored.append(node) or 1)
    outcome = tree_rollouts(search, chains=1, forks=1, length=3, at=lambda chain, fork: chain[1], score_steps=False)
    assert Counter(scored) == Counter(outcome.leaves)
    assert sorted((leaf.depth, leaf.terminal) for leaf in scored) == [(2, "terminated"), (3, "truncated")]


def test_a_chain_that_a_fault_ended_is_forked_once_it_is_whole(tree):
    def broken(node):
        raise NoReward("no score")

    options = {"chains": 1, "forks": 2, "length": 2, "score_steps": False}
    outcome = tree_rollouts(Search(tree, Counting(), broken), **options)
    assert (len(outcome.faults), outcome.leaves, outcome.steps) == (1, [], 0)
    leaves = tree_rollouts(Search(tree, Counting(), lambda node: 1), **options).leaves
    assert [leaf.terminal for leaf in leaves] == ["truncated"] * 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"chains": 0}, "chains must be above 0"),
        ({"forks": -1}, "forks must be 0 or more"),
        ({"at": "middle"}, "'random', 'entropy' or a function"),
        ({"at": "entropy"}, "has no `entropy`"),
        ({"at": lambda chain, fork: chain[-1]}, "before its leaf"),
    ],
)
def test_settings_that_make_no_sense_are_refused(tree, options, message):
    with pytest.raises(InvalidRequest, match=message):
        tree_rollouts(Search(tree, lambda node, index: {"noop": True}, lambda node: 0), length=2, **options)
