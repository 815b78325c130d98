"""Records the search that the benchmark replays: `python -m bench.record_search`, after a change to examples/tasks.

The search is treesearch's `beam`, in VMs, scored by each task's own tests. No model takes part: the policy is the
script below, which looks, tries two things, and finishes the better one.
"""

import json
import tempfile
from pathlib import Path

import treesearch
from treesearch.algorithms import Search, beam
from treesearch.tasks import Task

ROOT = Path(__file__).parents[1]
TRY = """python3 -c 'from slugify import slugify; print(slugify("Top 10 -- why not?"))'"""
COUNT = "from collections import Counter; print(Counter(open('access.log').read().split()[1::3]).most_common()[0][0])"
SCRIPT = {
    "fix-slugify": [
        ["cat slugify.py"],
        [f"sed -i 's/a-z]/a-z]+/' slugify.py && {TRY}", f"sed -i 's/a-z]/a-z0-9]+/' slugify.py && {TRY}"],
        [f"""sed -i 's/lower())/lower()).strip("-")/' slugify.py && {TRY}"""],
    ],
    "log-summary": [
        ["wc -l access.log && head -3 access.log"],
        ["grep -c 500 access.log | tee failures.txt", "awk '$3 >= 500' access.log | wc -l | tee failures.txt"],
        [f'python3 -c "{COUNT}" | tee busiest.txt'],
    ],
}
"""For each task, the actions to try at each depth."""
FILES = {"fix-slugify": "/app/slugify.py", "log-summary": "/app/access.log"}


def search(client, name):
    """The task's tree, and its nodes in the order that they were made."""

    def policy(node, index):
        actions = SCRIPT[name][node.depth]
        return {"run": actions[index], "timeout": 600} if index < len(actions) else None

    task, nodes = Task(ROOT / "examples/tasks" / name), []
    tree = task.tree(client)
    outcome = beam(Search(tree, policy, task.scorer, goal=1, parallel=1, on_node=nodes.append), width=1, prune=False)
    assert outcome.reason == "goal", outcome
    return tree, nodes


def record(client):
    tasks, steps, numbers = {}, [], {}
    for name, path in FILES.items():
        tree, nodes = search(client, name)
        tests = sorted((ROOT / "examples/tasks" / name / "tests").glob("*.*"))
        tasks[name] = {
            "files": {path: tree.root.read(path).decode()},
            "tests": {f"/tests/{file.name}": file.read_text() for file in tests},
        }
        for node in nodes:
            assert (node.observation.exit_code, node.observation.stderr) == (0, ""), node.observation
            seen = {"run": node.action["run"], "output": node.observation.stdout, "reward": node.reward}
            steps.append({"task": name, "parent": numbers.get(node.parent, 0), **seen})
            numbers[node.id] = len(steps)
    return {"recorded_by": "bench/record_search.py: beam search with a scripted policy", "tasks": tasks, "steps": steps}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, treesearch.local(folder) as client:
        (ROOT / "treesearch/benchmark/search.json").write_text(json.dumps(record(client), indent=1) + "\n")
