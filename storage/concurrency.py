"""What asyncio lacks: work that outlasts a cancellation, owners for tasks, locks by key, and batches.

anyio's shielded scopes cannot do the first, since `Task.cancel()` and `asyncio.timeout` go straight through them.
"""

import asyncio
import copy
import logging
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Hashable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import asynccontextmanager, contextmanager, nullcontext, suppress
from typing import Any, Generic, TypeVar, TypeVarTuple
from weakref import WeakValueDictionary

T = TypeVar("T")
R = TypeVar("R")
Arguments = TypeVarTuple("Arguments")
log = logging.getLogger(__name__)

_TURN_SECONDS = 0.005


async def uncancellable(work: Awaitable[T]) -> T:
    """Await `work` to its end. A cancellation takes effect only then."""
    future = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(future)
    except asyncio.CancelledError:
        while not future.done():
            with suppress(asyncio.CancelledError):
                await asyncio.wait([future])
        if not future.cancelled():
            future.exception()
        raise


async def in_thread(function: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
    """Like `asyncio.to_thread`, but the caller's clean-up never runs while the thread still does."""
    return await uncancellable(asyncio.get_running_loop().run_in_executor(None, function, *arguments))


async def paced(items: Iterable[T]) -> AsyncIterator[T]:
    """For a long loop that must stay on the event loop: other tasks get a turn every few milliseconds."""
    due = time.monotonic() + _TURN_SECONDS
    for item in items:
        yield item
        if time.monotonic() >= due:
            await asyncio.sleep(0)
            due = time.monotonic() + _TURN_SECONDS


def start_thread(function: Callable[[*Arguments], T], *arguments: *Arguments) -> Future[T]:
    """Call it in a thread of its own, which neither fills a pool nor keeps the process from exiting."""
    future = Future[T]()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


async def in_own_thread(function: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
    """For a call that may hang on the network. A cancelled caller leaves it running, so that must do no harm."""
    return await asyncio.wrap_future(start_thread(function, *arguments))


async def gather_all(*work: Awaitable[T]) -> list[T]:
    """Like `gather`, but a failure is raised only once all have ended. `TaskGroup` would cancel them and wrap it."""
    futures = [asyncio.ensure_future(each) for each in work]
    await asyncio.gather(*futures, return_exceptions=True)
    return [future.result() for future in futures]


@asynccontextmanager
async def alongside(work: Coroutine[Any, Any, T]) -> AsyncIterator["asyncio.Task[T]"]:
    """Run `work` until the block ends. How it ended matters only to a block that asks."""
    task = asyncio.create_task(work)
    task.add_done_callback(_ignore_failure)
    try:
        yield task
    finally:
        task.cancel()
        await asyncio.wait([task])


async def race(one: Coroutine[Any, Any, object], other: Coroutine[Any, Any, object]) -> None:
    """End as the first of them does."""
    async with alongside(one) as first, alongside(other) as second:
        await asyncio.wait([first, second], return_when=asyncio.FIRST_COMPLETED)
        (first if first.done() else second).result()


class KeyedLock:
    """A lock for each key, as in `async with locks[key]`. It exists only while it is held or waited for."""

    def __init__(self) -> None:
        self._locks: WeakValueDictionary[Hashable, asyncio.Lock] = WeakValueDictionary()

    def __getitem__(self, key: Hashable) -> asyncio.Lock:
        return self._locks.setdefault(key, asyncio.Lock())

    async def wait_for_holders(self) -> None:
        """Until all who hold one now have let it go."""
        for lock in list(self._locks.values()):
            async with lock:
                pass


class Interruptible:
    """Blocks that another task can end with an error. Each is cancelled, cleans up, and then raises that error."""

    def __init__(self) -> None:
        self._blocks: dict[Hashable, set[Callable[[Exception], None]]] = {}

    @contextmanager
    def under(self, key: Hashable) -> Iterator[None]:
        task, errors = asyncio.current_task(), list[Exception]()
        assert task
        earlier = task.cancelling()

        def interrupt(error: Exception) -> None:
            if not errors:
                errors.append(copy.copy(error))  # Or all the blocks would add to one traceback.
                task.cancel()

        self._blocks.setdefault(key, set()).add(interrupt)
        try:
            yield
        except asyncio.CancelledError:
            if errors and task.cancelling() <= earlier + 1:  # A cancellation by anyone else goes on.
                raise errors[0] from None
            raise
        finally:
            if errors:
                task.uncancel()
            self._blocks[key].remove(interrupt)
            if not self._blocks[key]:
                del self._blocks[key]

    def interrupt(self, keys: Iterable[Hashable], error: Exception) -> None:
        for key in keys:
            for interrupt in self._blocks.get(key, ()):
                interrupt(error)

    def interrupt_all(self, error: Exception) -> None:
        self.interrupt(self._blocks, error)


class BackgroundTasks:
    """Owns tasks that outlive the call that starts them. Unlike in a `TaskGroup`, one that fails ends no other."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()
        self._failing_until = 0.0

    def __len__(self) -> int:
        return len(self._tasks)

    @property
    def is_failing(self) -> bool:
        """Whether some work has failed, and has not yet run again for as long as it paused."""
        return time.monotonic() < self._failing_until

    async def back_off(self, pause: float) -> None:
        """Wait before work that has failed is tried again."""
        self._failing_until = max(self._failing_until, time.monotonic() + 2 * pause)
        await asyncio.sleep(pause)

    def start(self, work: Coroutine[Any, Any, T], awaited: bool = False) -> asyncio.Task[T]:
        """A failure is logged with its traceback, unless the task is `awaited` by someone who reports it."""
        task = asyncio.create_task(work, name=getattr(work, "__qualname__", None))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(_ignore_failure if awaited else _log_failure)
        return task

    def supervise(self, loop: Callable[[], Awaitable[object]], pause: float = 5) -> asyncio.Task[None]:
        """Run `loop` until it returns or is cancelled. If it fails, that is logged, and it starts again after `pause`.

        Failing the server instead would end every VM, over a fault that may well pass, such as a full disk.
        """

        async def supervise() -> None:
            while True:
                try:
                    await loop()
                    return
                except Exception:
                    log.exception("%s failed, and starts again in %g s", getattr(loop, "__qualname__", loop), pause)
                await self.back_off(pause)

        return self.start(supervise())

    def cancel(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def drain(self, cancel: bool = False) -> None:
        """Wait until all have ended, including those that start meanwhile."""
        while self._tasks:
            if cancel:
                self.cancel()
            await asyncio.wait(self._tasks)


def _ignore_failure(task: asyncio.Task[Any]) -> None:
    """Whoever was to report it may have given up waiting, and asyncio would then log it as a bug."""
    if not task.cancelled():
        task.exception()


def _log_failure(task: asyncio.Task[Any]) -> None:
    if not task.cancelled() and (error := task.exception()):
        log.error("%s failed", task.get_name(), exc_info=error)


class Batcher(Generic[T, R]):
    """Does `work` once for all the items that come before it begins. Its result or its failure goes to each caller."""

    def __init__(self, work: Callable[[list[T]], Awaitable[R]], turn: asyncio.Lock | None = None) -> None:
        """With `turn`, a batch goes on filling until it gets that lock."""
        self._work, self._turn = work, turn
        self._next: tuple[list[T], asyncio.Task[R]] | None = None

    async def join(self, item: T) -> R:
        if not self._next:
            self._next = (fresh := list[T]()), asyncio.create_task(self._run(fresh))
            self._next[1].add_done_callback(_ignore_failure)
        items, running = self._next
        items.append(item)
        return await asyncio.shield(running)

    async def _run(self, items: list[T]) -> R:
        async with self._turn or nullcontext():
            self._next = None
            return await self._work(items)
