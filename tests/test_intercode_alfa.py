"""The example that converts InterCode-ALFA, on its real package."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import treesearch
from tests.servers import cli

pytestmark = pytest.mark.slow

CHECKOUT = Path(__file__).parents[1]
MAKE_A_FOLDER, PRINT_THE_USER = 5, 10
DROPPED = {
    0: "the references disagree",
    2: "a reference needs a missing program",
    6: "a reference fails",
    21: "doing nothing, or counting nothing, passes",
    42: "the result changes with the machine or the clock",
}


@pytest.fixture(scope="module")
def converted(client, tmp_path_factory):
    folder = tmp_path_factory.mktemp("alfa")
    download = ["download", "--quiet", "--no-deps", "--only-binary", ":all:", "--dest", folder, "icalfa==0.3.6"]
    subprocess.run([CHECKOUT / ".tools/bin/pip", *download], check=True)
    [wheel], numbers = folder.glob("*.whl"), map(str, [MAKE_A_FOLDER, PRINT_THE_USER, *DROPPED])
    command = [sys.executable, CHECKOUT / "examples/intercode_alfa/convert.py", wheel, folder / "tasks"]
    env = os.environ | {"TREESEARCH_URL": client.url, "TREESEARCH_API_KEY": client.api_key}
    done = subprocess.run([*command, "--only", *numbers], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return folder / "tasks", done.stderr


def test_only_sound_tasks_are_kept_and_they_pass_the_check(client, converted):
    tasks, log = converted
    for number, reason in DROPPED.items():
        assert f"alfa-{number:03} dropped: {reason}\n" in log
    assert "MIT-ALFA" in (tasks / "LICENSE.txt").read_text()
    checked = cli("task", "check", tasks, client=client)
    verdicts = {row["task"]: row["verdict"] for row in json.loads(checked.stdout)}
    assert verdicts == {"alfa-005": "ok", "alfa-010": "ok"}, checked.stdout


@pytest.mark.parametrize(
    ("number", "commands", "reward"),
    [
        (MAKE_A_FOLDER, ["cd /testbed; mkdir -pv test_dir; touch /tmp/notes"], 1),
        (MAKE_A_FOLDER, ["touch /testbed/test_dir"], 0),
        (MAKE_A_FOLDER, ["mkdir /testbed/test_dir; mkfifo /extra"], 0),
        (MAKE_A_FOLDER, ["mkdir /testbed/test_dir; : > /testbed/hello.c"], 0),
        (PRINT_THE_USER, ["ls /", "stat -c %U /", "true"], 1),
        (PRINT_THE_USER, ["true"], 0),
        (PRINT_THE_USER, ["cut -d: -f1 /etc/passwd"], 0),
        (PRINT_THE_USER, ["whoami; rm /testbed/hello.c"], 0),
    ],
)
def test_any_right_answer_passes_and_nothing_else(client, converted, number, commands, reward):
    task = treesearch.Task(converted[0] / f"alfa-{number:03}")
    node = task.tree(client, f"alfa-{number}").root
    for command in commands:
        [node] = node.expand([command])
    assert task.grade(node).reward == reward
