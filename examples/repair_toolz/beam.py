"""A beam search for two bugs planted in a real library, graded by its own tests. Install python3-toolz first."""

import re
from functools import cache
from pathlib import Path

import treesearch
from treesearch.algorithms import Score, Search, beam

LIBRARY = "/usr/lib/python3/dist-packages/toolz"
FILE = "/src/toolz/dicttoolz.py"

# The session loads pytest once, and every grader's VM is forked with it loaded. It must not import toolz yet.
RUNNER = """
import pytest

class Share:
    def pytest_sessionfinish(self, session):
        with open("/logs/reward.txt", "w") as file:
            print(session.testscollected and 1 - session.testsfailed / session.testscollected, file=file)

def test(path, *plugins):
    pytest.main([path, "-q", "--tb=no", "--assert=plain", "-o", "pythonpath=/src", "--rootdir=/"], plugins)

test("/dev/shm")
"""


@cache  # Reading from a node takes a VM, and the policy is called once for each action.
def suspects(node):
    lines = node.read(FILE).decode().splitlines()
    return [number for number, line in enumerate(lines, 1) if re.match(r" +if .*not ", line)]


def policy(node, index):
    """A model would be sampled here. This one drops a `not` from each condition in turn."""
    if index >= len(suspects(node)):
        return None
    number = suspects(node)[index]
    return {"run": f"sed -i '{number}s/not //' {FILE}", "metadata": {"label": f"line {number}: drop a not"}}


def scorer(node):
    tests = "test('/src/toolz/tests/test_dicttoolz.py', Share())"
    grade = node.grade(tests, session="python", mode="clean", base=start, paths=[FILE], reward_file="/logs/reward.txt")
    return Score(grade.reward, metadata={"tests": grade.observation.stdout})


with treesearch.Client() as client:
    client.build(LIBRARY, "toolz", dockerfile=Path(__file__).with_name("Dockerfile"), on_log=print)
    tree = client.tree("repair-toolz", "toolz", metadata={"instruction": "Make the tests of dicttoolz pass."})
    [start] = tree.root.expand([{"session": "python", "input": RUNNER, "key": "runner", "timeout": 600}])
    outcome = beam(Search(tree, policy, scorer, start=start, goal=1, on_node=print), width=2, branching=4)

    print(outcome, outcome.best.diff(start, [FILE]).patch, sep="\n")
    tree.export("preferences", "pairs.jsonl")
    print(f"Pruned {tree.prune(keep_best=1).nodes} more nodes. Browse them all at {tree.browser_url()}")
