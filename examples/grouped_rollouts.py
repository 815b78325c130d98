"""A group of episodes from one costly prefix, graded by a test that no node ever holds, with their advantages."""

import statistics

import treesearch
from treesearch.algorithms import Score, Search, rollouts

GUESSES = ["sort words", "sort -r words", "sort -u words", "cat words"]


def policy(node, index):
    """A model would be sampled here. What it said travels with the node."""
    return {"run": f"{GUESSES[index]} > answer", "cwd": "/tmp", "metadata": {"message": GUESSES[index]}}


def scorer(node):
    grade = node.grade("cmp answer expected", {"expected": "fig\npear\n"}, cwd="/tmp")
    return Score(grade.reward, terminal=True)


with treesearch.Client() as client:
    tree = client.tree("grouped-rollouts")
    [prefix] = tree.root.expand([{"write": {"/tmp/words": "pear\nfig\npear\n"}, "key": "prefix"}])
    group = rollouts(Search(tree, policy, scorer, start=prefix), group=len(GUESSES)).leaves
    mean = statistics.mean(leaf.reward for leaf in group)
    for leaf in group:
        print(f"{leaf.reward - mean:+.2f} {leaf.metadata['message']}")
