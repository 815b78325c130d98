"""`treesearch search`, against a scripted model on loopback."""

import os
import shutil
import signal
import subprocess
import threading
from pathlib import Path

import pytest
from typer.testing import CliRunner

from api.cli import app
from api.cli.task_search import Algorithm, SearchConfig
from tests.agent import PROGRAM, runs
from tests.scripted import block, scripted_model
from tests.servers import COMMAND, cli
from treesearch import InvalidRequest, TreesearchError
from treesearch.tasks import Task

TASK = Path(__file__).parents[2] / "examples" / "tasks" / "log-summary"
TURNS = ["found=$(grep -c ' 5..$' access.log); echo $found | tee failures.txt", "echo /cart > busiest.txt; ls /tests"]


def solver(body):
    return block(TURNS[len(body["messages"]) > 2])


@pytest.fixture
def model():
    with scripted_model() as model:
        model.answer = solver
        yield model


def test_a_spent_budget_is_named_and_a_larger_one_solves_the_task(client, model):
    command = ["search", TASK, *model.flags, "--algorithm", "best-first"]
    first = cli(*command, "--tokens", 10, client=client)
    assert first.returncode == 1 and "raise --tokens" in first.stdout and "reward 0.5" in first.stdout, first.stderr
    second = cli(*command, client=client)
    assert second.returncode == 0 and "from 1 node." in second.stdout and "2 nodes and 20 tokens" in second.stdout
    assert f"$ {TURNS[0]}\n3\n$ {TURNS[1]}\nls: cannot access '/tests'" in second.stdout
    opening, following = model.requests
    assert (opening["path"], opening["key"], opening["model"]) == ("/v1/chat/completions", "Bearer k", "m")
    assert "failures.txt" in opening["messages"][1]["content"]
    assert following["messages"][-1] == {"role": "user", "content": "Exit code 0.\n3\n"}


def test_an_agent_searches_a_task_and_one_that_is_missing_is_named(client, model, tmp_path):
    (tmp_path / "agent.py").write_text(PROGRAM)
    model.answer = lambda body: (200, runs(TURNS[len(body["messages"]) > 2]))
    command = ["search", TASK, *model.flags, "--algorithm", "best-first", "--agent-files", tmp_path, "--agent"]
    solved = cli(*command, "python3 /opt/agent/agent.py 'solve()'", client=client)
    assert solved.returncode == 0 and f"$ {TURNS[0]}\n3\n$ {TURNS[1]}" in solved.stdout, solved.stderr
    assert "failures.txt" in model.requests[0]["messages"][1]["content"] and model.requests[0]["key"] == "Bearer k"
    missing = cli(*command, "no-such-agent", "--run", "no-agent", client=client)
    assert missing.returncode == 1 and "exited with 127 without calling the model" in missing.stderr
    assert client.trees(run="no-agent")[0].metadata["failure"]["cause"] == "agent_failed" and len(model.requests) == 2
    assert "--system does not go with --agent" in cli(*command, "any", "--system", "Be brief.", client=client).stderr


@pytest.mark.slow
def test_it_goes_on_after_ctrl_c_on_a_server_of_its_own(model, tmp_path):
    thinking, released = threading.Event(), threading.Event()

    def slow(body):
        if len(body["messages"]) > 2:
            thinking.set()
            released.wait()
        return solver(body)

    model.answer, env = slow, os.environ | {"TREESEARCH_URL": ""}
    command = ["search", str(TASK), *model.flags, "--data-dir", str(tmp_path / "data")]
    with subprocess.Popen([COMMAND, *command], env=env, stdout=subprocess.PIPE, text=True) as running:
        assert thinking.wait(600)
        running.send_signal(signal.SIGINT)
        assert "run the same command to go on" in running.communicate()[0] and running.returncode == 130
    released.set()
    done = cli(*command, env=env)
    shutil.rmtree(tmp_path / "data")
    assert done.returncode == 0 and "Going on" in done.stdout, done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["beam", "rollouts"])
def test_the_other_algorithms_solve_it(client, model, algorithm):
    done = cli("search", TASK, *model.flags, "--algorithm", algorithm, "--clean", "/app", client=client)
    assert done.returncode == 0 and "Solved" in done.stdout, done.stderr


def test_a_search_goes_on_when_it_is_given_the_network_but_a_run_does_not():
    def config(network):
        return SearchConfig("", "m", Algorithm.mcts, 1, 1, 1, {}, {"network": network}, {}, {"temperature": None})

    off, on = (config(network).digest(Task(TASK, network=network).digest()) for network in (False, True))
    assert off == on and config(False).run_digest != config(True).run_digest


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--extra-body", "[1]"], "--extra-body takes a JSON object"),
        (["--tools", "{"], "--tools takes `bash` or"),
        (["--system", "@/no/such/file"], "/no/such/file"),
        (["--run", "a/b"], "no slash"),
    ],
)
def test_a_bad_option_is_explained(model, flags, message):
    done = CliRunner().invoke(app, ["search", str(TASK), *model.flags, *flags])
    assert isinstance(done.exception, TreesearchError) and message in str(done.exception)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_task_saved_on_windows_is_the_same_task(tmp_path, encoding):
    copy = shutil.copytree(TASK, tmp_path / "task")
    for name in ("instruction.md", "task.toml", "tests/test.sh"):
        (copy / name).write_text((TASK / name).read_text(), encoding=encoding, newline="\r\n")
    assert Task(copy).digest() == Task(TASK).digest()
    (copy / "environment" / "access.txt").write_text("")
    assert Task(copy).digest() != Task(TASK).digest()


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("tests/test.sh", None, r"has no tests/test\.sh"),
        ("instruction.md", " ", "is empty"),
        ("task.toml", "a = 1\nb =", "line 2|end of document"),
        ("task.toml", "[verifier]\ntimeout_sec =\xa0300\n", r"line 2.*'timeout_sec =\\xa0300'"),
        ("task.toml", "[verifier]\ntimeout_sec = -1", r"verifier\.timeout_sec"),
    ],
)
def test_a_bad_task_is_explained(tmp_path, name, text, message):
    file = shutil.copytree(TASK, tmp_path / "task") / name
    file.write_text(text) if text else file.unlink()
    with pytest.raises(InvalidRequest, match=message):
        Task(tmp_path / "task")
