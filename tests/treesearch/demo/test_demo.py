import json
import os
import pty
import re
import subprocess
from contextlib import suppress

import httpx
import pytest

from tests.servers import COMMAND, cli
from treesearch.algorithms import Search, mcts
from treesearch.demo import inputs
from treesearch.demo.repair import Repair, verdict

BITS = "def bits(n):\n    while n:\n        print(n)\n        yield n % 2, n / 3\n        n //= 1\n"
BITS_CASES = [[[0], []], [[1], [[1, 0.5]]], [[2], [[0, 1], [1, 0.5]]], [[5], [[1, 2.5], [0, 1], [1, 0.5]]]]


def files(folder, source, cases):
    program = folder / f"{re.search(r'def (.+?)[(]', source)[1]}.py"
    program.write_text(source)
    (folder / "cases.jsonl").write_text("\n".join(map(json.dumps, cases)))
    return program, folder / "cases.jsonl"


def repair(tree, *problem):
    made = Repair(tree, inputs.load(*files(*problem)), 10_000)
    return made, Search(tree, made.policy, made.scorer, parallel=2, goal=1)


def test_the_default_demo_repairs_its_program(tmp_path):
    done = cli("demo", "--seconds", 86400)  # A busy host must not spend the budget.
    assert done.returncode == 0, done.stdout + done.stderr
    assert "\x1b" not in done.stdout and re.search(r"^node [2-5] +depth 2", done.stdout, re.M)
    assert float(re.search(r"Stored: .* or ([\d.]+)x", done.stdout)[1]) > 5 and re.search(r"Fork: +\d+ ms", done.stdout)
    # The printed diff, applied here, is the proof.
    problem, namespace = inputs.sample(), {}
    (tmp_path / problem.file).write_text(problem.source)
    subprocess.run(["git", "apply"], input=done.stdout, text=True, cwd=tmp_path, check=True)
    exec((tmp_path / problem.file).read_text(), namespace)
    for arguments, expected in problem.cases.values():
        assert [*map(list, namespace["free_slots"](*arguments))] == expected


def test_bad_files_are_refused_before_a_server_starts(tmp_path):
    program, cases = files(tmp_path, BITS, [[[0], []], [0, []]])
    done = cli("demo", "--program", program, "--cases", cases, "--data-dir", tmp_path / "data")
    assert done.returncode == 1 and "line 2 is not a case" in done.stderr and not (tmp_path / "data").exists()


@pytest.mark.slow
def test_an_endless_printing_generator_with_two_bugs(tree, tmp_path):
    _, search = repair(tree, tmp_path, BITS, BITS_CASES)
    best, namespace = mcts(search, 60, exploration=0.1, width=4, widening=0.4).best, {}
    exec(verdict(best).source, namespace)
    assert [*namespace["bits"](6)] == [(0, 3), (1, 1.5), (1, 0.5)]


@pytest.mark.slow
def test_deep_recursion_and_a_version_that_ends_python(tree, tmp_path):
    source = "import os\ndef depth(n):\n    return depth(n - 1) + 2 if n else n and os._exit(1)\n"
    made, search = repair(tree, tmp_path, source, [[[0], 0], [[3], 3], [[5000], 5000]])
    assert made.first.passed == 1 and mcts(search, 30, width=10).reason == "goal"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "code", "message"),
    [
        ("def same(n):\n    return n", 1, "Not repaired: at best 1 of 2 cases pass, and the budget is spent; --nodes"),
        ("def same(n):\n    return 'x' if n == 1 else n", 0, "All 2 cases pass already"),
        ("import numpy\ndef same(n): pass", 1, "No module named 'numpy'"),
    ],
)
def test_other_ends_are_clear(tmp_path, source, code, message):
    program, cases = files(tmp_path, source, [[[0], 0], [[1], "x"]])
    done = cli("demo", "--program", program, "--cases", cases, "--nodes", 1)
    assert done.returncode == code and message in done.stdout + done.stderr


@pytest.mark.slow
def test_on_a_terminal_the_tree_is_drawn_and_served_until_enter(tmp_path):
    program, cases = files(tmp_path, "def add(a, b):\n    return a - b", [[[1, 2], 3], [[4, 7], 11]])
    ours, theirs = pty.openpty()
    command, env, screen = [COMMAND, "demo", "--program", program, "--cases", cases], {"TERM": "xterm"}, b""
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, env=os.environ | env) as demo:
        os.close(theirs)
        try:
            while b"Press Enter" not in screen:
                screen += os.read(ours, 4096)
            assert (
                httpx.get(re.search(r"Browse the tree at (\S+)", screen.decode())[1], trust_env=False).status_code < 400
            )
        finally:
            with suppress(OSError):
                os.write(ours, b"\n")
    os.close(ours)
    assert demo.returncode == 0 and "└─ " in screen.decode()
