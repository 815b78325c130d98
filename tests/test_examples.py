import os
import subprocess
import sys
from pathlib import Path

import pytest

from treesearch.tasks import Task

EXAMPLES = Path(__file__).parents[1] / "examples"
PRINTS = {"count_to_ten.py": "10]", "grouped_rollouts.py": "+0.75 sort -u words", "own_algorithm.py": "finished 10\n"}


@pytest.mark.parametrize("name", PRINTS)
def test_an_example_runs(client, name):
    env = os.environ | {"TREESEARCH_URL": client.url, "TREESEARCH_API_KEY": client.api_key}
    assert PRINTS[name] in subprocess.check_output([sys.executable, EXAMPLES / name], env=env, text=True)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "at_first"), [("log-summary", 0), ("fix-slugify", 0.25)])
def test_a_task_is_solved_by_its_solution(client, name, at_first):
    task = Task(EXAMPLES / "tasks" / name)
    root = client.tree(template=task.template(client, print)).root
    [solved] = root.expand([["bash", "-c", (task.folder / "solution" / "solve.sh").read_text()]])
    assert (task.grade(root).reward, task.grade(solved, clean=["/app"]).reward) == (at_first, 1)
