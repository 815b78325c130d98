"""A folder of tasks as a run, with a scripted endpoint and real guests."""

import json
import os
import shutil
import signal
import subprocess
import threading

import pytest

from api.cli.runs import sign_test
from api.cli.task_search import why_unsolved
from tests.scripted import block, completion, scripted_model
from tests.servers import COMMAND, cli
from treesearch import GuestDied, InvalidRequest
from treesearch.algorithms import Outcome

GRADER = "[ -e /{0} ] && echo 1 > /logs/verifier/reward.txt || echo 0 > /logs/verifier/reward.txt\n"


def write_task(folder, name, grader=None, toml=""):
    (folder / name / "tests").mkdir(parents=True, exist_ok=True)
    (folder / name / "instruction.md").write_text(f"Make /{name}")
    (folder / name / "task.toml").write_text(toml)
    (folder / name / "tests/test.sh").write_text(grader or GRADER.format(name))


def knows(*names):
    def answer(body):
        name = body["messages"][1]["content"].removeprefix("Make /")
        return block(f"touch /{name}") if name in names else completion("I cannot.")

    return answer


@pytest.fixture
def model():
    with scripted_model() as model:
        yield model


def test_trees_are_filtered_by_run_and_metadata(client):
    one, two = (client.tree(metadata={"run": "a&b", "seed": seed, "tags": {"x": [1]}}) for seed in (1, 2))
    assert [tree.id for tree in client.trees(run="a&b")] == [two.id, one.id] and not client.trees(run="a")
    assert [tree.id for tree in client.trees(run="a&b", metadata={"seed": 1, "tags": {"x": [1]}})] == [one.id]
    assert not client.trees(run="a&b", metadata={"absent": None})
    with pytest.raises(InvalidRequest, match="JSON object"):
        client.trees(metadata=["seed"])


def test_a_run_outlives_its_broken_tasks_and_says_why_each_failed(client, model, tmp_path):
    write_task(tmp_path, "easy"), write_task(tmp_path, "hard"), write_task(tmp_path, "malformed", toml="a =")
    write_task(tmp_path, "gpu", toml="[environment]\ngpus = 1")
    write_task(tmp_path, "no-uv", "uv run pytest\necho 0 > /logs/verifier/reward.txt")
    write_task(tmp_path, "refused"), (environment := tmp_path / "refused/environment").mkdir()
    (environment / "Dockerfile").write_text("FROM base\nCOPY --parents a b")
    model.answer = knows("easy")
    done = cli("search", tmp_path, *model.flags, "--run", "mixed", "--jobs", 2, "--nodes", 2, client=client)
    assert done.returncode == 1 and "1 of 6 tasks solved, with 30 tokens" in done.stdout, done.stdout + done.stderr
    assert "uv: command not found" in done.stdout and "--network" in done.stdout and len(model.requests) == 3
    failures = {"unsupported": 2, "nodes_budget": 1, "invalid_task": 1, "grader_failed": 1}
    [run] = [run for run in json.loads(cli("runs", client=client).stdout) if run["run"] == "mixed"]
    assert run == {"run": "mixed", "tasks": 6, "solved": 1, "tokens": 30, "nodes": 3, "failures": failures}
    assert sorted(tree.name for tree in client.trees(run="mixed")) == ["mixed/easy", "mixed/hard", "mixed/no-uv"]
    assert "format_error" in client.get_tree("mixed/hard").root.children()[0].metadata  # Prose does not finish.
    other = cli("search", tmp_path, *model.flags, "--run", "mixed", "--max-tokens", 9, client=client)
    assert other.returncode == 1 and "searched with max_tokens null; give the same options" in other.stderr


@pytest.mark.slow
def test_runs_resume_and_are_compared_exported_and_regraded(client, model, tmp_path):
    write_task(tasks := tmp_path / "tasks", "one"), write_task(tasks, "two")
    thinking, released = threading.Event(), threading.Event()

    def slow(body):
        if "two" in body["messages"][1]["content"]:
            thinking.set()
            released.wait()
        return knows("one", "two")(body)

    model.answer, command = slow, ["search", str(tasks), *model.flags, "--nodes", "1"]
    address = ["--url", client.url, "--api-key", client.api_key]
    with subprocess.Popen([COMMAND, *command, *address, "--run", "A"], stdout=subprocess.PIPE, text=True) as running:
        assert thinking.wait(600)
        running.send_signal(signal.SIGINT)
        assert "run the same command to go on" in running.communicate()[0] and running.returncode == 130
    released.set()
    assert [task["cause"] for task in json.loads(cli("runs", "A", client=client).stdout)] == [None, "unfinished"]
    assert cli(*command, "--run", "A", client=client).returncode == 0 and len(model.requests) == 3

    model.answer = knows("two")
    assert cli(*command, "--run", "B", client=client).returncode == 1
    compared = json.loads(cli("compare", "A", "B", client=client).stdout)
    assert (compared["a"]["solved"], compared["b"]["solved"], compared["only_a"]) == (2, 1, ["one"])
    assert "there is no run 'C'" in cli("compare", "A", "C", client=client).stderr

    def rewards(*options):
        done = cli("export", "--run", "A", "--format", "atif", *options, client=client)
        return [json.loads(line)["extra"]["reward"] for line in done.stdout.splitlines()]

    assert rewards() == [1, 1]
    assert cli("export", "--run", "A", "--format", "dot", "-o", tmp_path / "dots", client=client).returncode == 0
    assert sorted(path.name for path in (tmp_path / "dots").iterdir()) == ["one.dot", "two.dot"]

    write_task(tasks, "one", GRADER.format("other"))
    assert "one: task_changed" in cli(*command, "--run", "A", client=client).stdout
    assert cli("regrade", "--run", "A", "--name", "harder", client=client).returncode == 0
    assert (rewards(), rewards("--score", "harder")) == ([1, 1], [0, 1])
    moved = shutil.move(tasks / "one", tmp_path / "moved")
    (pruned := client.get_tree("B/one").root.children()[0]).prune()
    assert json.loads(cli("regrade", "B/one", moved, client=client).stdout)[0]["pruned"] == [pruned.id]
    assert cli("regrade", "A/one", moved, client=client).returncode == 0
    assert [task["solved"] for task in json.loads(cli("runs", "A", client=client).stdout)] == [False, True]
    shutil.move(moved, tasks / "one")
    assert "one: nodes_budget" in cli(*command, "--run", "A", client=client).stdout


@pytest.mark.slow
def test_an_endpoint_that_refuses_everything_stops_the_run(client, model, tmp_path):
    for name in "abcde":
        write_task(tmp_path, name)
    model.answer = lambda body: (401, {"error": "bad key"})
    done = cli("search", tmp_path, *model.flags, client=client)
    assert done.returncode == 1 and "bad key" in done.stderr and len(model.requests) == 3


@pytest.mark.slow
def test_each_failure_has_its_own_cause_whatever_its_text(client, model, tmp_path):
    write_task(tmp_path, "long"), write_task(tmp_path, "refused")
    write_task(tmp_path, "wreck", "[ -e /wreck ] || echo 0 > /logs/verifier/reward.txt")
    (misnamed := tmp_path / os.fsdecode(b"caf\xe9")).mkdir()
    (misnamed / "task.toml").touch()
    errors = {"Make /long": (400, {"code": "context_length_exceeded"}), "Make /refused": (403, {})}
    model.answer = lambda body: errors.get(body["messages"][1]["content"]) or knows("wreck")(body)
    flags = [*model.flags, "--run", "causes", "--nodes", 1, "--strict"]

    def causes():
        return {task["task"]: task["cause"] for task in json.loads(cli("runs", "causes", client=client).stdout)}

    assert cli("search", tmp_path / "refused", *flags, client=client).returncode == 1
    assert causes() == {"refused": "endpoint"}
    assert "0 of 4 tasks solved" in cli("search", tmp_path, *flags, client=client).stdout
    found = {"caf\ufffd": "invalid_task", "long": "instruction_too_long", "wreck": "grader_failed"}
    assert causes() == found | {"refused": "endpoint"}
    assert len(cli("export", "--run", "causes", "--format", "atif", client=client).stdout.splitlines()) == 1

    (tmp_path / "long/instruction.md").write_text("Make /wreck")  # Its tree has no step, so it starts anew.
    write_task(tmp_path, "wreck", toml="[environment]\nmemory_mb = 512")
    assert cli("regrade", "causes/wreck", client=client).returncode == 0
    again = cli("search", tmp_path, *flags, client=client).stdout
    assert "long: nodes_budget" in again and "wreck: task_changed" in again


def test_a_path_that_a_fault_ended_is_not_put_down_to_the_model(tree):
    assert why_unsolved(Outcome("finished", tree.root, [], []))[0] == "paths_ended"
    assert why_unsolved(Outcome("finished", tree.root, [], [GuestDied("it panicked")]))[0] == "faults"


def test_the_sign_test():
    assert [sign_test(*split) for split in [(0, 0), (5, 0), (1, 9), (3, 3)]] == [1, 1 / 16, 22 / 1024, 1]
