"""How a list of real steps is measured and checked, which is the same whatever runs them."""

import re
import shlex
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Generic, TypeVar

from treesearch import TreesearchError
from treesearch.benchmark.cpu import CpuClock
from treesearch.benchmark.timing import Sample, timed

State = TypeVar("State")

GRADER, REWARD_FILE = "/tests/test.sh", "/logs/verifier/reward.txt"


@dataclass(frozen=True)
class Step:
    line: str
    output: str = ""
    """A regular expression for all that it prints."""
    parent: int = 0
    """The number of the step that it follows, from 1. With 0 it starts from the parent of them all."""
    session: bool = False
    """It is input to a shell that stays."""
    tests: Mapping[str, str] | None = None
    """A grader's files. With them, its child is then graded in a fork that is thrown away, and must earn `reward`."""
    reward: float = 0


@dataclass(frozen=True)
class Result(Generic[State]):
    child: State
    exit_code: int | None
    output: str
    restored: bool
    """It began from a snapshot, and not in a machine that was still there."""


class Runner(ABC, Generic[State]):
    """One way to take steps. Each marks with `_call` what its caller would wait for."""

    def __init__(self, cpu: CpuClock) -> None:
        self._cpu, self._sample = cpu, {"ms": 0.0, "cpu_ms": 0.0}
        self._idle_share = 0.0

    def measure(self, parent: State, steps: Sequence[Step]) -> Sample:
        """The means of a step, and how many of those that went straight on from the last one needed a restore."""
        self._settle()
        self._idle_share = self._cpu.wait_until_idle()
        self._sample = sample = {"ms": 0.0, "cpu_ms": 0.0}
        states, restores, before = [parent], 0, self._stored_bytes()
        for number, step in enumerate(steps):
            result = self._checked(states[step.parent], step)
            states.append(result.child)
            restores += result.restored and 0 < step.parent == number
        with self._background():
            self._settle()
        sample["bytes"] = self._stored_bytes() - before
        self._discard(states[1:])
        return {name: total / len(steps) for name, total in sample.items()} | {"restores": restores}

    def parent(self, step: Step) -> State:
        """A new child of the template, made by that step."""
        child = self._checked(self._template(), step).child
        self._settle()
        return child

    def _checked(self, state: State, step: Step) -> Result[State]:
        result = self._step(state, step)
        if result.exit_code != 0 or not re.fullmatch(step.output, result.output, re.DOTALL):
            seen = f"exited with {result.exit_code} and printed {result.output[-500:]!r}"
            raise TreesearchError(f"the benchmark's `{step.line}` {seen}, where {step.output!r} was expected")
        if step.tests and (reward := self._grade(result.child, step.tests)) != step.reward:
            raise TreesearchError(f"the benchmark's `{step.line}` earned {reward}, where {step.reward} was expected")
        return result

    @contextmanager
    def _call(self) -> Iterator[None]:
        with self._background(), timed(call := Sample(), "ms"):
            yield
        self._sample["ms"] += call["ms"]

    @contextmanager
    def _background(self) -> Iterator[None]:
        """Work that nobody waits for costs only CPU time."""
        began = self._cpu.ms()
        with timed(block := Sample(), "ms"):
            yield
        self._sample["cpu_ms"] += max(0, self._cpu.ms() - began - self._idle_share * block["ms"])

    def _settle(self) -> None:
        """Wait for whatever was put off until after a reply."""
        self._cpu.wait_until_idle()

    @abstractmethod
    def _template(self) -> State: ...

    @abstractmethod
    def _step(self, state: State, step: Step) -> Result[State]: ...

    @abstractmethod
    def _grade(self, state: State, tests: Mapping[str, str]) -> float | None: ...

    @abstractmethod
    def _stored_bytes(self) -> int: ...

    @abstractmethod
    def _discard(self, states: Sequence[State]) -> None: ...


def grading_line(tests: Mapping[str, str]) -> str:
    """A grade as one shell line, which prints the reward."""
    folders = sorted({str(PurePosixPath(path).parent) for path in (*tests, REWARD_FILE)})
    writes = [f"printf %s {shlex.quote(text)} > {shlex.quote(path)}" for path, text in tests.items()]
    start = f"mkdir -p {shlex.join(folders)}", f": > {REWARD_FILE}"
    return "; ".join([*start, *writes, f"bash {GRADER} > /dev/null 2>&1", f"cat {REWARD_FILE}"])


def reward_in(output: str) -> float | None:
    try:
        return float(output)
    except ValueError:
        return None
