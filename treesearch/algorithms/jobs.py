"""The threads of a search."""

from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from threading import Thread
from typing import Any

from treesearch.errors import GuestDied, TreesearchError
from treesearch.grading import NoReward

FAULTS = GuestDied, NoReward
"""One action that panics a kernel or wrecks the grader should not end a long search."""
_MOST_FAULTS_IN_A_ROW = 10


class Jobs:
    """Used from one thread, which is also where the jobs' errors are raised, or set aside in `faults`."""

    def __init__(self, parallel: int) -> None:
        self.running, self.faults = 0, list[TreesearchError]()
        self._parallel, self._in_a_row = parallel, 0
        self._finished: SimpleQueue[BaseException | None] = SimpleQueue()

    def start(self, work: Callable[..., object], *arguments: Any) -> None:
        """Returns once there is room for another, so that the next choice is made on the latest results."""
        # A daemon, since Ctrl-C should not wait for a model's reply.
        Thread(target=self._run, args=(work, *arguments), daemon=True).start()
        self.running += 1
        if self.running >= self._parallel:
            self.wait()

    def wait(self) -> bool:
        """For one job to end. False if none is running."""
        if not self.running:
            return False
        error = self._finished.get()
        self.running -= 1
        self._in_a_row = self._in_a_row + 1 if error else 0
        if isinstance(error, FAULTS) and self._in_a_row < _MOST_FAULTS_IN_A_ROW:
            self.faults.append(error)
        elif error:
            raise error
        return True

    def join(self, *ignored: type[Exception]) -> None:
        while self.running:
            with suppress(*ignored):
                self.wait()

    def _run(self, work: Callable[..., object], *arguments: Any) -> None:
        try:
            work(*arguments)
        except BaseException as error:
            self._finished.put(error)
        else:
            self._finished.put(None)
