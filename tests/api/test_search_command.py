"""`treesearch search`, against a scripted model on loopback."""

import json
import os
import shutil
import signal
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from tests.servers import COMMAND, cli
from treesearch import InvalidRequest, Unreachable
from treesearch.algorithms.chat import ChatPolicy, command_in
from treesearch.tasks import Task

TASK = Path(__file__).parents[2] / "examples" / "tasks" / "log-summary"
TURNS = ["found=$(grep -c ' 5..$' access.log); echo $found | tee failures.txt", "echo /cart > busiest.txt; ls /tests"]


def completion(text):
    return 200, {"choices": [{"message": {"content": text}}], "usage": {"total_tokens": 10}}


def solver(body):
    return completion(f"Next:\n```bash\n{TURNS[len(body['messages']) > 2]}\n```")


class Model(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(body | {"path": self.path, "key": self.headers["Authorization"]})
        status, reply = self.server.answer(body)
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def model():
    with ThreadingHTTPServer(("127.0.0.1", 0), Model) as server:
        server.requests, server.answer, server.url = [], solver, f"http://127.0.0.1:{server.server_port}/v1"
        server.handle_error = lambda *_: None
        server.flags = ["--base-url", server.url, "--model", "m", "--model-key", "k", "--parallel", "1", "--width", "1"]
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_spent_budget_is_named_and_a_larger_one_solves_the_task(client, model):
    command = ["search", TASK, *model.flags, "--algorithm", "best-first"]
    first = cli(*command, "--tokens", 10, client=client)
    assert first.returncode == 1 and "raise --tokens" in first.stdout and "reward 0.5" in first.stdout, first.stderr
    second = cli(*command, client=client)
    assert second.returncode == 0 and "from 1 nodes" in second.stdout and "2 nodes and 20 tokens" in second.stdout
    assert f"$ {TURNS[0]}\n3\n$ {TURNS[1]}\nls: cannot access '/tests'" in second.stdout
    opening, following = model.requests
    assert (opening["path"], opening["key"], opening["model"]) == ("/v1/chat/completions", "Bearer k", "m")
    assert "failures.txt" in opening["messages"][1]["content"]
    assert following["messages"][-1] == {"role": "user", "content": "Exit code 0.\n3\n"}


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


def test_an_endpoint_that_is_busy_is_asked_again_and_other_faults_are_told(tree, model):
    replies = [(429, {}), completion("Done."), (401, {"error": "bad key"}), (200, {"choices": []})]
    model.answer, policy = lambda body: replies.pop(0), ChatPolicy(model.url, "m", "Do it.")
    assert policy(tree.root, 0)["metadata"] == {"message": "Done.", "finished": True}
    with pytest.raises(InvalidRequest, match=r"401.*bad key"):
        policy(tree.root, 0)
    with pytest.raises(Unreachable, match="chat completion"):
        policy(tree.root, 0)


@pytest.mark.parametrize(
    ("reply", "command"),
    [
        ("<think>```bash\nno\n```</think>```Bash\nls\n```", "ls"),
        ("```python\nx\n```\nso\n```\ncat <<E\n a\nE\n```", "cat <<E\n a\nE"),
        ("````sh\necho '\n```\n'\n````", "echo '\n```\n'"),
        ("All done.", ""),
    ],
)
def test_the_command_is_found_in_a_reply(reply, command):
    assert command_in(reply) == command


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
