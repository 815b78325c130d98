"""treesearch as a contender: one of its runtimes, through the SDK."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from storage.space import allocated
from treesearch import Node, Observation, Tree, TreesearchError
from treesearch.benchmark.cpu import CpuClock
from treesearch.benchmark.runner import GRADER, REWARD_FILE, Result, Runner, Step
from treesearch.benchmark.timing import TIMEOUT

_COMPRESSION_SECONDS = 300


def wait_for_background_work(cpu: CpuClock, store: Path) -> None:
    """Compression starts a while after a step, so an idle server may not have finished."""
    deadline = time.monotonic() + _COMPRESSION_SECONDS
    while any(store.glob("to-compress/*")):
        if time.monotonic() > deadline:
            raise TreesearchError("the server has not finished compressing: this host is too busy, or its disk is full")
        time.sleep(0.05)
    cpu.wait_until_idle()


class ServiceRunner(Runner[Node]):
    """With `warmed`, each step's fork is started while a model would think. That counts as CPU time only."""

    def __init__(self, cpu: CpuClock, tree: Tree, store: Path, warmed: bool = False) -> None:
        super().__init__(cpu)
        self._tree, self._store, self._warmed = tree, store, warmed

    def parent(self, step: Step) -> Node:
        parent = super().parent(step)
        parent.read("/etc/hostname")  # As a grader would, this uses up the VM that made it.
        return parent

    def _template(self) -> Node:
        return self._tree.root

    def _step(self, state: Node, step: Step) -> Result[Node]:
        if self._warmed:
            with self._background():
                state.warm()
                self._cpu.wait_until_idle()
        action = {"session": "shell", "input": step.line} if step.session else {"run": step.line}
        with self._call():
            [child] = state.expand([action], timeout=TIMEOUT)
        start, seen = child.timings.start, child.observation or Observation()
        if state.depth == 1 and start != (wanted := "warmed" if self._warmed else "cold"):
            raise TreesearchError(f"the benchmark got a {start} start, where it wanted a {wanted} one")
        return Result(child, seen.exit_code, seen.stdout + seen.stderr, restored=start != "hot")

    def _grade(self, state: Node, tests: Mapping[str, str]) -> float:
        with self._call():
            return state.grade(["bash", GRADER], tests, reward_file=REWARD_FILE, timeout=TIMEOUT).reward

    def _settle(self) -> None:
        wait_for_background_work(self._cpu, self._store)

    def _stored_bytes(self) -> int:
        return sum(map(allocated, self._store.glob("blobs/*")))

    def _discard(self, states: Sequence[Node]) -> None:
        """The next child then has no sibling to share pages with, so it stores what a first child does."""
        for state in states:
            if state.depth == 2:
                state.prune(purge=True)
