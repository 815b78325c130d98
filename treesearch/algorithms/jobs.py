"""What a search does at once: in threads under `Client`, and in asyncio tasks under `AsyncClient`."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent import futures
from contextlib import suppress
from queue import SimpleQueue
from threading import Thread
from typing import Any, TypeVar

from anyio.from_thread import start_blocking_portal

from treesearch.errors import GuestDied, TreesearchError
from treesearch.models.grading import NoReward
from treesearch.sdk.operations import is_blocking, operation, resolve, run_blocking
from treesearch.sdk.transport import Transport

T = TypeVar("T")
Pending = futures.Future[Any] | asyncio.Future[Any]

FAULTS = GuestDied, NoReward
"""One action that panics a kernel or wrecks the grader should not end a long search."""
_MAX_FAULTS_IN_A_ROW = 10


class Jobs:
    """The algorithm starts them and waits for them. That is where their errors are raised, or set aside in `faults`."""

    def __init__(self, transport: Transport, parallel: int) -> None:
        self.running, self.faults = 0, list[TreesearchError]()
        self._transport, self._parallel, self._in_a_row = transport, parallel, 0
        self._tolerated: set[BaseException] = set()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._finished: Any = SimpleQueue() if transport.blocking else asyncio.Queue()

    @operation
    async def start(self, work: Callable[..., object], *arguments: Any) -> None:
        """Returns once there is room for another, so that the next choice is made on the latest results."""
        self.spawn(work, *arguments).add_done_callback(self._finished.put_nowait)
        self.running += 1
        if self.running >= self._parallel:
            await resolve(self.wait())

    def tolerate(self, error: TreesearchError) -> None:
        """For a job that is about to raise this: it is the fault of one step, whatever its type."""
        self._tolerated.add(error)

    @operation
    async def wait(self) -> bool:
        """For one job to end. False if none is running."""
        if not self.running:
            return False
        job = await resolve(self._finished.get())
        self.running -= 1
        error = job.exception()
        is_fault = isinstance(error, FAULTS) or error in self._tolerated
        self._in_a_row = self._in_a_row + is_fault if error else 0  # A job that was stopped does not count.
        if is_fault and isinstance(error, TreesearchError) and self._in_a_row < _MAX_FAULTS_IN_A_ROW:
            self.faults.append(error)
        elif error:
            raise error
        return True

    @operation
    async def join(self, *ignored: type[Exception]) -> None:
        while self.running:
            with suppress(*ignored):
                await resolve(self.wait())

    def spawn(self, work: Callable[..., object], *arguments: Any) -> Pending:
        """Begin work that does not count as a job."""

        async def run() -> object:
            return await resolve(work(*arguments))

        if self._transport.blocking:
            return in_background(run_blocking, run())
        self._tasks.add(task := asyncio.create_task(run()))
        task.add_done_callback(self._forget)
        return task

    async def first_done(self, *pending: Any, timeout: float | None = None) -> bool:
        """Wait for any of them. False if the time ran out."""
        wait: Any = futures.wait if self._transport.blocking else asyncio.wait
        done, _ = await resolve(wait(pending, timeout=timeout, return_when=futures.FIRST_COMPLETED))
        return bool(done)

    async def uninterrupted(self, work: Awaitable[T]) -> T:
        """A cancellation waits for it to end."""
        if self._transport.blocking:
            return await work
        task = asyncio.ensure_future(work)
        try:
            return await asyncio.shield(task)
        finally:
            await asyncio.wait([task])

    async def cancel(self) -> None:
        """Every task that is left. Threads cannot be cancelled, and run on."""
        while self._tasks:
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(self._tasks.copy())

    def _forget(self, task: asyncio.Task[Any]) -> None:
        self._tasks.remove(task)
        if not task.cancelled():
            task.exception()  # Otherwise asyncio logs the error of work whose result was no longer wanted.


async def on_a_loop(caller: object, work: Callable[..., Awaitable[T]], *arguments: Any) -> T:
    """For work that suspends, within an operation that must not if `caller` is from the blocking client."""
    if not is_blocking(caller):
        return await work(*arguments)
    with start_blocking_portal() as portal:  # This thread may run an event loop already, as a notebook's does.
        return portal.call(work, *arguments)


def in_background(work: Callable[..., T], *arguments: Any) -> futures.Future[T]:
    """In a daemon thread, unlike an executor's, since Ctrl-C should not wait for a model's reply."""
    result = futures.Future[T]()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(work(*arguments))
        except BaseException as error:
            result.set_exception(error)

    Thread(target=run, daemon=True).start()
    return result
