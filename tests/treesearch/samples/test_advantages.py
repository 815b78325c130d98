"""Each method against values worked out from its definition, which docs/exports.md gives."""

from math import sqrt

import numpy as np
import pytest

from treesearch import InvalidRequest
from treesearch.algorithms import Search, tree_rollouts

# The leaves' mean is 1/2, and their sample deviation is the root of 1/3. V(a) = 2/3, V(ad) = 1/2 and V(b) = 0.
REWARDS = {"ac": 1, "ade": 1, "adf": 0, "bg": 0}


def advantages(client, trees, method, **options):
    """By path: one for each step."""
    found = {}
    for row in client.samples(trees, advantage=method, **{"shared_prefix": "each"} | options):
        assert not any(row["advantages"][1::2])
        found[bytes(row["response_ids"][::2]).decode()] = row["advantages"][::2]
    return found


def close_to(expected):
    return {path: pytest.approx(values, abs=1e-12) for path, values in expected.items()}


def test_grpo(client, grow):
    z = 0.5 / sqrt(1 / 3)
    expected = {"ac": [z] * 2, "ade": [z] * 3, "adf": [-z] * 3, "bg": [-z] * 2}
    assert advantages(client, grow(REWARDS | {"a": 9})[0], "grpo") == close_to(expected)


def test_equal_rewards_and_a_lone_episode_have_no_advantage(client, grow):
    for method in "grpo", "tree_grpo", "treerl", "bpo", "gigpo":
        assert advantages(client, grow({"a": 0.1 + 0.2, "b": 0.3})[0], method) == close_to({"a": [0], "b": [0]})
        assert advantages(client, grow({"ab": 1})[0], method) == {"ab": [0, 0]}


def test_tree_grpo_adds_the_z_scores_in_the_tree_and_in_the_group(client, grow):
    trees = [grow({"ab": 1, "ac": 0, "d": 0})[0], grow({"e": 1, "f": 3})[0]]
    # The first tree has mean 1/3 and variance 1/3, the second 2 and 2, and the group 1 and 3/2.
    lost = -1 / 3 / sqrt(1 / 3) - 1 / sqrt(1.5)
    expected = {"ab": [2 / 3 / sqrt(1 / 3)] * 2, "ac": [lost] * 2, "d": [lost]}
    expected |= {"e": [-1 / sqrt(2)], "f": [1 / sqrt(2) + 2 / sqrt(1.5)]}
    assert advantages(client, trees, "tree_grpo") == close_to(expected)


def test_to_tree_grpo_a_chain_with_its_forks_is_a_tree(client, tree):
    def policy(node, index):
        tokens = {"kept": 2 * node.depth, "prompt_ids": [1], "completion_ids": [ord("0") + index]}
        return {"noop": True, "metadata": {"tokens": tokens, "path": node.metadata.get("path", "") + str(index)}}

    search = Search(tree, policy, lambda node: float(node.metadata["path"] != "01"))
    tree_rollouts(search, chains=2, forks=2, length=2)
    # The group has mean 3/4 and deviation 1/2. Only the first chain has a spread: the root of 1/2.
    expected = {"00": [sqrt(0.5) + 0.5] * 2, "01": [-sqrt(0.5) - 1.5] * 2, "10": [0.5] * 2, "11": [0.5] * 2}
    assert advantages(client, tree, "tree_grpo") == close_to(expected)


def test_treerl(client, grow):
    a, ad = (1 / 6 + 1 / 6) / sqrt(3), (0 - 1 / 6) / sqrt(2)
    expected = {"ac": [a, 1 / 2 + 1 / 3], "ade": [a, ad, 1], "adf": [a, ad, -1], "bg": [-1, -1 / 2]}
    assert advantages(client, grow(REWARDS)[0], "treerl") == close_to(expected)


def test_bpo(client, grow):
    expected = {"ac": [1, 1 / 2], "ade": [1, 0, 1], "adf": [0, -1, -1], "bg": [-2 / 3, -2 / 3]}
    assert advantages(client, grow(REWARDS)[0], "bpo") == close_to(expected)
    expected = {"abx": [0, 1 - 1, 0], "ac": [0, 0 - 1.5], "ad": [0, 2 - 0.5]}
    assert advantages(client, grow({"abx": 1, "ac": 0, "ad": 2})[0], "bpo") == close_to(expected)


def test_gigpo_discounts_the_rewards_of_inner_steps(client, grow):
    tree, _ = grow({"a": 0.5, "ac": 1, "ad": 0, "b": 0, "be": 1}, actions={})
    # The episodes' totals are 1.5, 0.5 and 1. From the root the returns are 1, 0.5 and 0.5, and from a, 1 and 0.
    expected = {"ac": [0.5 + 1 / 3, 0.5 + 0.5], "ad": [-0.5 - 1 / 6, -0.5 - 0.5], "be": [-1 / 6, 0]}
    assert advantages(client, tree, "gigpo", gamma=0.5) == close_to(expected)


def test_gigpo_groups_states_with_the_same_history_and_those_that_are_linked(client, grow):
    same = {"run": "echo same"}
    tree, nodes = grow({"ax": 1, "by": 0, "cz": 0.5}, actions={"a": same, "b": same})
    assert [each[1] for each in advantages(client, tree, "gigpo").values()] == pytest.approx([0.5 + 0.5, -1, 0])
    nodes["c"].link_to(nodes["a"])
    nodes["cz"].update(reward=2)
    assert [each[1] for each in advantages(client, tree, "gigpo").values()] == pytest.approx([0, -2, 2])


def test_a_shared_step_that_is_trained_once_gets_the_mean_of_its_advantages(client, grow):
    z = 0.5 / sqrt(1 / 3)
    expected = {"ac": [z / 3, z], "ade": [0, 0, z], "adf": [0, 0, -z], "bg": [-z, -z]}
    assert advantages(client, grow(REWARDS)[0], "grpo", shared_prefix="once") == close_to(expected)


def test_a_function_gives_a_number_for_a_trajectory_or_for_each_step(client, grow):
    tree, _ = grow({"ab": 2, "c": 3})
    assert advantages(client, tree, lambda group: np.array([it[-1].reward for it in group])) == {"ab": [2, 2], "c": [3]}
    assert advantages(client, tree, lambda group: [[node.depth for node in it] for it in group]) == {
        "ab": [1, 2],
        "c": [1],
    }
    for wrong in [1], [1, [1, 2]], [float("nan"), 1], ["a", 1], [None, 1]:
        with pytest.raises(InvalidRequest, match="advantage"):
            client.samples(tree, advantage=lambda group, wrong=wrong: wrong)


def test_only_trees_of_one_task_are_compared(client, grow):
    def first(**options):
        return advantages(client, [grow({"a": 1}, **options)[0], other], "bpo")["a"]

    other, _ = grow({"b": 0})
    assert (first(), first(prompt=9), first(metadata={"task": "x"})) == ([1], [0], [0])
    other, _ = grow({"b": 0}, metadata={"group": "one", "task_digest": "x"})
    assert first(prompt=9, metadata={"group": "one"}) == [1]
    assert first(metadata={"group": "two", "task_digest": "x"}) == [0]
