"""Kill the trainer and the server in mid-batch, reopen the tree by name, and count."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.treesearch.algorithms.games import assert_counted_once, four_then_two, near
from treesearch import algorithms

# The third node is left unscored and the fourth scored but not counted, with other steps in flight.
TRAINER = """
import itertools, sys, threading, treesearch
from treesearch import algorithms
from tests.treesearch.algorithms.games import four_then_two, near

turns, backup = itertools.count(1), treesearch.Node.backup

def scorer(node):
    turn = next(turns)
    if turn == 3:
        threading.Event().wait()
    threading.current_thread().last = turn == 4
    return near(100)(node)

def stuck_backup(*arguments, **options):
    if threading.current_thread().last:
        print("now", flush=True)
        threading.Event().wait()
    return backup(*arguments, **options)

treesearch.Node.backup = stuck_backup
tree = treesearch.Client().tree("long", budget={"depth": 2})
getattr(algorithms, sys.argv[1])(algorithms.Search(tree, four_then_two, scorer))
"""


@pytest.mark.parametrize(
    "name", ["mcts", pytest.param("beam", marks=pytest.mark.slow), pytest.param("best_first", marks=pytest.mark.slow)]
)
def test_a_killed_search_goes_on_with_nothing_counted_twice(server, name):
    client = server.start()
    env = os.environ | {"TREESEARCH_URL": client.url, "TREESEARCH_API_KEY": client.api_key}
    command, root = [sys.executable, "-c", TRAINER, name], Path(__file__).parents[3]
    with subprocess.Popen(command, env=env, cwd=root, stdout=subprocess.PIPE) as trainer:
        try:
            assert trainer.stdout.readline() == b"now\n"
            server.kill()
        finally:
            trainer.kill()

    tree, scored = server.start().tree("long"), []
    before = list(tree.nodes())[1:]
    assert any(node.estimate is None for node in before)
    assert any(node.estimate is not None and not node.visits for node in before)

    def scorer(node):
        scored.append(node)
        return near(100)(node)

    assert getattr(algorithms, name)(algorithms.Search(tree, four_then_two, scorer)).reason == "depth"
    assert_counted_once(tree)
    assert tree.spent.nodes == 4 + 4 * 2 and set(before) <= set(tree.nodes())
    assert len(set(scored)) == len(scored) == 12 - sum(node.estimate is not None for node in before)
