"""`treesearch search` with a real model. What it says is not known in advance, but each label must fit what it said."""

import json

import pytest

from tests.api.test_runs import write_task
from tests.models import serving
from tests.servers import cli
from treesearch.algorithms import Search, rollouts
from treesearch.algorithms.chat import ChatPolicy

pytestmark = pytest.mark.slow

SYSTEM = """Reply with one command in a bash block.

Task: Create an empty file /data.
```bash
touch /data
```

Task: Create the directory /out.
```bash
mkdir /out
```"""
INSTRUCTIONS = {
    "notes": "Task: Create an empty file /notes.",
    "build": "Task: Create the directory /build.",
    "essay": "Write a long essay on the history of Rome.",
}
CONTEXT = 512


@pytest.fixture(scope="module")
def url():
    with serving("135M", context=CONTEXT) as url:
        yield url


def test_a_real_model_searches_a_folder_of_tasks(client, url, tmp_path):
    for name, instruction in INSTRUCTIONS.items():
        write_task(tmp_path, name)
        (tmp_path / name / "instruction.md").write_text(instruction)
    model = ["--base-url", url, "--model", "smollm2", "--temperature", 0.8, "--max-tokens", 24, "--system", SYSTEM]
    done = cli("search", tmp_path, *model, "--run", "real", "--nodes", 24, "--depth", 1, "--parallel", 1, client=client)
    results = {task["task"]: task for task in json.loads(cli("runs", "real", client=client).stdout)}
    assert done.returncode == 1 and results["essay"]["cause"] == "nodes_budget", done.stdout + done.stderr
    assert results["notes"]["solved"] or results["build"]["solved"], done.stdout
    assert f"with {sum(task['tokens'] for task in results.values())} tokens" in done.stdout

    reasons = set()
    for name in results:
        for node in client.get_tree(f"real/{name}").root.children():
            facts, ran = node.metadata, "input" in node.action
            reasons.add(facts["finish_reason"])
            labels = [ran, facts["finished"], "format_error" in facts, node.terminal == "truncated"]
            assert sum(labels) == 1 and labels[-1] == (facts["finish_reason"] == "length"), facts
            assert not facts["finished"] or "done" in facts["message"].lower()
            assert node.reward == (ran and node.grade(f"test -e /{name}", record=False).reward)
    assert reasons == {"length", "stop"}


def test_a_real_context_that_fills_up_truncates_the_path(tree, url):
    policy = ChatPolicy(
        url, "smollm2", "Say yes.", temperature=0, stop=[" ", "."], parser=lambda reply: f"seq {CONTEXT}"
    )
    [leaf] = rollouts(Search(tree, policy, lambda node: 0), 1).leaves
    assert (leaf.depth, leaf.terminal, leaf.metadata["context_exceeded"]) == (1, "truncated", True)
