"""A change to a sandbox runs to its end when its caller is cancelled, unless it has to wait for something."""

import asyncio
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar
from weakref import WeakSet

from storage.concurrency import uncancellable

T = TypeVar("T")

_abandoned: WeakSet[asyncio.Future[Any]] = WeakSet()
_waiting: set[asyncio.Future[Any]] = set()


async def shielded(work: Awaitable[T]) -> T:
    """Like `uncancellable`, but a cancellation ends `work` in the `cancellable` block that it is in, or next enters."""
    task = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        _abandoned.add(task)
        if task in _waiting:
            task.cancel()
        with suppress(Exception):
            await uncancellable(task)
        raise


@contextmanager
def cancellable() -> Iterator[None]:
    task = asyncio.current_task()
    assert task
    if task in _abandoned:
        raise asyncio.CancelledError
    _waiting.add(task)
    try:
        yield
    finally:
        _waiting.remove(task)
