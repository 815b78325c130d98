"""What agents do, as scenarios: each list of steps on each of our runtimes, on plain runsc and on the bare host."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from treesearch.benchmark import template
from treesearch.benchmark.harness import Harness
from treesearch.benchmark.runner import GRADER, REWARD_FILE, Runner, Step
from treesearch.benchmark.timing import Contender, Scenario

RUNTIMES = {"VM": "vm", "gVisor": "gvisor"}
CONTENDERS = "VM", "VM, warmed", "gVisor", "gVisor, warmed", "plain runsc", "host"
_QUICK_STEPS = 3


@dataclass(frozen=True)
class Workload:
    name: str
    title: str
    steps: Sequence[Step]
    rounds: int
    setup: Step = Step("echo started > /tmp/started")  # noqa: RUF009
    """It makes their parent from the template."""
    warmed: bool = True
    """Whether our runtimes are also measured warmed."""

    def scenario(self, harness: Harness) -> Scenario:
        if self is LIBRARY_TESTS and not harness.library:
            return Scenario({}, 0)
        steps = self.taken(harness.quick)
        with_warmed = self is PYTEST if harness.quick else self.warmed

        def ours(runtime: str) -> dict[str, Contender]:
            cold, warmed = harness.service(RUNTIMES[runtime]), harness.service(RUNTIMES[runtime], warmed=True)
            parent = cold.parent(self.setup)
            runners = {runtime: cold} | ({f"{runtime}, warmed": warmed} if with_warmed else {})
            return {name: partial(runner.measure, parent, steps) for name, runner in runners.items()}

        def peer(runner: Runner[Any]) -> Contender:
            return partial(runner.measure, runner.parent(self.setup), steps)

        contenders: dict[str, Contender] = {}
        for runtime in RUNTIMES:
            contenders |= harness.attempt(runtime, partial(ours, runtime)) or {}
        contenders |= harness.if_available("plain runsc", lambda: peer(harness.runsc))
        contenders |= harness.if_available("host", lambda: peer(harness.host))
        named = {self.row(name): contender for name, contender in contenders.items()}
        return Scenario(named, 1 if harness.quick else self.rounds, settle_seconds=0)

    def taken(self, quick: bool) -> Sequence[Step]:
        return self.steps[:_QUICK_STEPS] if quick else self.steps

    def row(self, contender: str) -> str:
        return f"{self.name} on {contender}"


def _recorded() -> list[Step]:
    tasks = template.RECORDING["tasks"]
    return [
        Step(
            each["run"], re.escape(each["output"]), each["parent"], False, tasks[each["task"]]["tests"], each["reward"]
        )
        for each in template.RECORDING["steps"]
    ]


_DIFF = Step("git diff", r'diff --git a/prices\.py .*\n\+"""Prices, in whole cents\.""".*')
_IMPORT = Step("python3 -c 'import json, os; print(json.dumps(os.environ[\"STAGE\"]))'", '"test"\n')
_PYTEST = Step("pytest -q tests", r".*\n20 passed in [^\n]*\n")
_EDIT = Step("sed -i 's|// 10$|// 100|' prices.py")
_HIDDEN_TESTS = {
    GRADER: f"pytest -q tests /tests/test_discount.py; echo $(($? == 0)) > {REWARD_FILE}\n",
    "/tests/test_discount.py": "from prices import discounted\ndef test_it():\n    assert discounted(200, 5) == 190\n",
}

SESSION = Workload(
    "session",
    "A shell session's command",
    [Step("ls $folder; echo $STAGE", "test_prices.py\ntest\n", session=True)],
    rounds=3,
    setup=Step("folder=/app/tests", session=True),
)
GIT_DIFF = Workload("git_diff", "`git diff`", [_DIFF], rounds=3)
PYTHON_IMPORT = Workload("python_import", "A Python import", [_IMPORT], rounds=3)
PYTEST = Workload("pytest", "pytest, 20 small tests", [_PYTEST], rounds=9, setup=_PYTEST)
FIRST_PYTEST = Workload("first_pytest", "The same, for the first time", [_PYTEST], rounds=1, warmed=False)
LIBRARY_TESTS = Workload(
    "library_tests",
    "toolz's tests of its dictionaries and iterators",
    [Step("pytest -q toolz/tests/test_dicttoolz.py toolz/tests/test_itertoolz.py", r".*\n\d\d+ passed.*")],
    rounds=1,
)
EDIT_AND_GRADE = Workload(
    "edit_and_grade", "An edit and its grade", [replace(_EDIT, tests=_HIDDEN_TESTS, reward=1)], rounds=2
)
SEARCH = Workload("search", "A recorded search's step and grade", _recorded(), rounds=3)
CHAIN = Workload(
    "chain",
    "A chain's step",
    [replace(step, parent=number) for number, step in enumerate([_DIFF, _PYTEST, _EDIT, _IMPORT] * 2)],
    rounds=1,
    warmed=False,  # It is there to show the restores that warming would hide.
)

WORKLOADS = SESSION, GIT_DIFF, PYTHON_IMPORT, PYTEST, FIRST_PYTEST, LIBRARY_TESTS, EDIT_AND_GRADE, SEARCH, CHAIN
