"""Work that a cancelled caller must not walk away from."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import nullcontext, suppress
from typing import Any, Generic, TypeVar, TypeVarTuple

T = TypeVar("T")
R = TypeVar("R")
Arguments = TypeVarTuple("Arguments")
log = logging.getLogger(__name__)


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


class BackgroundTasks:
    """Owns background tasks, and logs their failures."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    def __len__(self) -> int:
        return len(self._tasks)

    def start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._done)
        return task

    async def drain(self, cancel: bool = False) -> None:
        while self._tasks:
            if cancel:
                for task in self._tasks:
                    task.cancel()
            await asyncio.wait(self._tasks)

    def _done(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log.warning("%s failed: %r", task.get_coro(), error)


class Batcher(Generic[T, R]):
    """Does `work` once for all the items that come before it begins. Its result or its failure goes to each caller."""

    def __init__(self, work: Callable[[list[T]], Awaitable[R]], turn: asyncio.Lock | None = None) -> None:
        """With `turn`, a batch goes on filling until it gets that lock."""
        self._work, self._turn = work, turn
        self._next: tuple[list[T], asyncio.Task[R]] | None = None

    async def join(self, item: T) -> R:
        if not self._next:
            self._next = (fresh := list[T]()), asyncio.create_task(self._run(fresh))
        items, running = self._next
        items.append(item)
        return await asyncio.shield(running)

    async def _run(self, items: list[T]) -> R:
        async with self._turn or nullcontext():
            self._next = None
            return await self._work(items)
