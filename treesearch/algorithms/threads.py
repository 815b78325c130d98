"""The threads of a search."""

from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from queue import SimpleQueue
from threading import Thread
from typing import Any, TypeVar

from treesearch.errors import GuestDied, TreesearchError
from treesearch.models.grading import NoReward

T = TypeVar("T")

FAULTS = GuestDied, NoReward
"""One action that panics a kernel or wrecks the grader should not end a long search."""
_MAX_FAULTS_IN_A_ROW = 10


class SearchThreads:
    """Used from one thread, which is also where the jobs' errors are raised, or set aside in `faults`."""

    def __init__(self, parallel: int) -> None:
        self.running, self.faults = 0, list[TreesearchError]()
        self._parallel, self._in_a_row = parallel, 0
        self._tolerated: set[BaseException] = set()
        self._finished: SimpleQueue[BaseException | None] = SimpleQueue()

    def start(self, work: Callable[..., object], *arguments: Any) -> None:
        """Returns once there is room for another, so that the next choice is made on the latest results."""
        in_background(work, *arguments).add_done_callback(lambda job: self._finished.put(job.exception()))
        self.running += 1
        if self.running >= self._parallel:
            self.wait()

    def tolerate(self, error: TreesearchError) -> None:
        """For a job that is about to raise this: it is the fault of one step, whatever its type."""
        self._tolerated.add(error)

    def wait(self) -> bool:
        """For one job to end. False if none is running."""
        if not self.running:
            return False
        error = self._finished.get()
        self.running -= 1
        is_fault = isinstance(error, FAULTS) or error in self._tolerated
        self._in_a_row = self._in_a_row + is_fault if error else 0  # A job that was stopped does not count.
        if is_fault and isinstance(error, TreesearchError) and self._in_a_row < _MAX_FAULTS_IN_A_ROW:
            self.faults.append(error)
        elif error:
            raise error
        return True

    def join(self, *ignored: type[Exception]) -> None:
        while self.running:
            with suppress(*ignored):
                self.wait()


def in_background(work: Callable[..., T], *arguments: Any) -> Future[T]:
    """In a daemon thread, unlike an executor's, since Ctrl-C should not wait for a model's reply."""
    result = Future[T]()

    def run() -> None:
        try:
            result.set_result(work(*arguments))
        except BaseException as error:
            result.set_exception(error)

    Thread(target=run, daemon=True).start()
    return result
