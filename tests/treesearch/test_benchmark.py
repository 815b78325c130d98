"""What the benchmark's figures and its exit status rest on. bench/ has the measurements themselves."""

import shlex
import subprocess
import sys
from contextlib import closing, suppress
from pathlib import Path

import pytest

from treesearch import InvalidRequest, TreesearchError
from treesearch.benchmark.cpu import CpuClock
from treesearch.benchmark.runner import Result, Runner, Step
from treesearch.benchmark.scenarios import SCENARIOS, chosen
from treesearch.benchmark.shell import Shell
from treesearch.benchmark.targets import Target
from treesearch.benchmark.template import RECORDING
from treesearch.benchmark.timing import ContenderUnavailable, process_tree

RELEASED = "starts sustained fan_out loaded replay depth jumps dirty_sizes compute memory checkpoints"


@pytest.fixture
def cpu():
    with closing(CpuClock()) as cpu:
        yield cpu


def test_the_real_steps_come_first_and_released_names_still_work():
    assert chosen([])[:9] == chosen(["real_steps", "pytest"])
    assert all(chosen([name])[0] in SCENARIOS for name in RELEASED.split())
    with pytest.raises(InvalidRequest, match=r"no scenario 'pytset'.* pytest"):
        chosen(["pytset"])


@pytest.mark.parametrize(
    ("bounds", "verdicts"),
    [
        ({"at_most": 2}, {2: "met", 2.1: "missed"}),
        ({"at_least": 2}, {2: "met", 1.9: "missed"}),
        ({"at_most": 2, "known_miss": 3}, {2: "met, though marked as a known miss", 3: "known miss", 3.1: "missed"}),
        ({"at_least": 2, "known_miss": 1}, {2: "met, though marked as a known miss", 1: "known miss", 0.9: "missed"}),
    ],
)
def test_a_known_miss_is_a_regression_only_beyond_its_bound(bounds, verdicts):
    assert {figure: Target("", float, **bounds).verdict(figure) for figure in verdicts} == verdicts


def test_a_target_has_a_figure_only_if_all_its_contenders_ran():
    target = Target("", lambda middle: middle("a:x+y") / middle("b"), at_most=1)
    samples = {"a": [{"x": 1, "y": y} for y in (1, 5, 50)]}
    assert target.measure(samples) is None
    assert target.measure(samples | {"b": [{"ms": 2}]}) == 3


def test_the_recorded_search_is_of_the_examples_as_they_are():
    examples = Path(__file__).parents[2] / "examples/tasks"
    assert RECORDING["tasks"].keys() == {task.name for task in examples.iterdir()}
    for name, task in RECORDING["tasks"].items():
        present = {file.read_text() for file in examples.glob(f"{name}/[et]*/*.*")}
        assert {*task["files"].values(), *task["tests"].values()} == present, "run `python -m bench.record_search`"


class Scripted(Runner):
    """Each line is the exit code and the output to give. Every step restores, and every grade gives 0.5."""

    def _template(self):
        return None

    def _step(self, state, step):
        return Result(None, int(step.line[0]), step.line[2:], restored=True)

    def _grade(self, state, tests):
        return 0.5

    def _stored_bytes(self):
        return 0

    def _settle(self):
        pass

    def _discard(self, states):
        pass


@pytest.mark.parametrize(
    "step", [Step("1 done", "done"), Step("0 done twice", "done"), Step("0 done", "done", tests={"a": ""}, reward=1)]
)
def test_a_step_that_went_wrong_gives_no_sample(cpu, step):
    with pytest.raises(TreesearchError, match="was expected"):
        Scripted(cpu).measure(None, [step])


def test_only_a_step_that_goes_straight_on_can_force_a_restore(cpu):
    steps = [Step("0", parent=parent) for parent in (0, 1, 2, 1, 0)]
    assert Scripted(cpu).measure(None, steps)["restores"] == 2


def test_cpu_time_includes_an_orphan_and_the_kernel(cpu):
    burn = "import os, time\nwhile time.process_time() < 0.2: os.urandom(1 << 20)"
    before = cpu.ms()
    subprocess.run(f"{shlex.join([sys.executable, '-Sc', burn])} &", shell=True, capture_output=True, check=True)
    assert cpu.ms() - before > 150


def test_a_shell_reports_failures_and_takes_its_processes_with_it():
    with closing(Shell()) as shell:
        assert shell.run("sleep 1000 & echo out; echo error >&2; (exit 3)") == (3, "out\nerror\n")
        with pytest.raises(ContenderUnavailable, match="failed: why"):
            shell.require("echo why; false")
        shell.require("until [ $(< /proc/$!/comm) = sleep ]; do :; done")
        [command_line] = [Path(f"/proc/{pid}/cmdline") for pid in process_tree(shell._process.pid)[2:]]
        assert command_line.read_text().startswith("sleep")
    with suppress(OSError):
        assert not command_line.read_text()
