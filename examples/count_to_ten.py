"""MCTS on a number that exists only in a running shell's memory: get from 1 to 10."""

import treesearch
from treesearch.algorithms import Score, Search, mcts

MOVES = ["+ 3", "* 2", "- 1"]


def policy(node, index):
    if index < len(MOVES):
        return {"session": "shell", "input": f"n=$((${{n:-1}} {MOVES[index]})); echo $n"}


def scorer(node):
    distance = abs(int(node.observation.stdout) - 10)
    return Score(reward=1 / (1 + distance), terminal=distance == 0)


with treesearch.Client() as client:
    tree = client.tree("count-to-ten", budget={"nodes": 60, "depth": 4})
    outcome = mcts(Search(tree, policy, scorer, goal=1, parallel=2), exploration=0.1)
    print(outcome.reason, [int(node.observation.stdout) for node in outcome.best.path()[1:]])
