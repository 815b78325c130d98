"""What E2B's clients do is in the sandbox's next node."""

import pytest
from e2b import CommandExitException, TimeoutException
from e2b_code_interpreter import Sandbox

import treesearch


@pytest.fixture(scope="module")
def both(_e2b_environment, client):
    with Sandbox.create("base", timeout=3600) as theirs:
        yield theirs, client.sandbox(theirs.sandbox_id)


def results(node):
    return [(step.exit_code, step.stdout, step.stderr) for step in node.observation.steps]


def test_commands_and_uploads_are_kept_in_order_with_native_actions(both):
    theirs, ours = both
    theirs.files.write("/tmp/small", "one\n")
    with pytest.raises(CommandExitException):
        theirs.commands.run("cat small; echo $A >&2; exit 3", cwd="/tmp", envs={"A": "bad"})
    ours.run("echo two")
    theirs.files.write("/tmp/large", b"x" * 20_000)
    with pytest.raises(TimeoutException):
        theirs.commands.run("sleep 999", timeout=3)
    while theirs.commands.list():  # It is killed a moment after its client gives up.
        pass
    node = ours.checkpoint()
    small, failed, native, large, _ = node.action["sequence"]
    assert (small["write"], large["write"]) == ({"/tmp/small": "one\n"}, {"/tmp/large": {"omitted": 20_000}})
    assert results(node)[:4] == [(0, "", ""), (3, "one\n", "bad\n"), (0, "two\n", ""), (0, "", "")]
    assert node.observation.exit_code == 3 and native == {"run": "echo two"}
    assert node.observation.steps[-1].timed_out
    assert failed["env"] == {"A": None} and "bad" not in str(node.action)
    with pytest.raises(treesearch.InvalidRequest, match="env"):
        node.expand([failed])
    assert node.expand([failed | {"env": {"A": "new"}}])[0].observation.stderr == "new\n"


@pytest.mark.parametrize("pause", [False, True])
def test_a_background_command_is_unfinished_and_its_result_comes_in_a_later_node(both, pause):
    theirs, ours = both
    ours.checkpoint()
    command = theirs.commands.run("read line; echo $line; exit 4", background=True, stdin=True, timeout=0)
    seen = ours.checkpoint().observation
    assert (seen.unfinished, seen.exit_code, seen.exit_codes) == (True, 0, [-1])
    if pause:
        ours.pause()
        ours.resume()
    followers = [theirs.commands.connect(command.pid, timeout=0) for _ in range(2)]
    theirs.commands.send_stdin(command.pid, "late\n")
    for follower in followers:
        with pytest.raises(CommandExitException):
            follower.wait()
    node = ours.checkpoint()
    assert node.action["run"][-1].startswith("read line")
    assert (node.observation.exit_code, node.observation.stdout, node.observation.unfinished) == (4, "late\n", False)


def test_cells_are_kept(both):
    theirs, ours = both
    ours.checkpoint()
    theirs.run_code("print('a'); 6 * 7")
    theirs.run_code("1 / 0")
    theirs.run_code("(exit 5)", context=theirs.create_code_context(language="bash"))
    node = ours.checkpoint()
    assert [step["session"] for step in node.action["sequence"]] == ["python", "python", "shell"]
    good, raised, _ = node.observation.steps
    assert (node.observation.exit_codes, good.stdout) == ([0, 1, 5], "a\n42\n") and "ZeroDivisionError" in raised.stderr
