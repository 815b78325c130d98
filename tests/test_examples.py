import os
import subprocess
import sys
from pathlib import Path

import pytest

from treesearch.tasks import Task

EXAMPLES = Path(__file__).parents[1] / "examples"
PRINTS = {"count_to_ten.py": "10]", "grouped_rollouts.py": "+0.75 sort -u words", "own_algorithm.py": "finished 10\n"}


def run(client, name, **options):
    env = os.environ | {"TREESEARCH_URL": client.url, "TREESEARCH_API_KEY": client.api_key}
    return subprocess.check_output([sys.executable, EXAMPLES / name], env=env, text=True, **options)


@pytest.mark.parametrize("name", PRINTS)
def test_an_example_runs(client, name):
    assert PRINTS[name] in run(client, name)


@pytest.mark.slow
def test_a_beam_finds_both_bugs_in_a_real_library(client, tmp_path):
    printed = run(client, "repair_toolz/beam.py", cwd=tmp_path)
    tree = client.get_tree("repair-toolz")
    best = tree.node(tree.best)
    assert (
        best.read("/src/toolz/dicttoolz.py") == Path("/usr/lib/python3/dist-packages/toolz/dicttoolz.py").read_bytes()
    )
    assert (
        f"Outcome(reason='goal', best=Node(id='{best.id}', depth=3," in printed
        and "+        if predicate(item)" in printed
    )
    assert " passed" in best.metadata["tests"] and "failed" not in best.metadata["tests"]
    assert [node for node in tree.nodes() if node.state == "ready"] == best.path()
    assert "Make the tests" in (tmp_path / "pairs.jsonl").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(("name", "at_first"), [("log-summary", 0), ("fix-slugify", 0.25)])
def test_a_task_is_solved_by_its_solution(client, name, at_first):
    task = Task(EXAMPLES / "tasks" / name)
    root = client.tree(template=task.template(client, print)).root
    [solved] = root.expand([["bash", "-c", (task.folder / "solution" / "solve.sh").read_text()]])
    assert (task.grade(root).reward, task.grade(solved, clean=["/app"]).reward) == (at_first, 1)
