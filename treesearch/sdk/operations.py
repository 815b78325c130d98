"""Code that is written once, and serves both clients.

Operations are coroutines. Under `AsyncClient` the caller awaits them. Under `Client` nothing in them ever suspends,
so `operation` and `streaming` run them to their end on the spot, with no event loop and no thread.
The decorators give the types of `Client`. `make surface` writes those of `AsyncClient` into async_types.pyi.
"""

import functools
import inspect
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Generator
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


def operation(function: Callable[P, Coroutine[Any, Any, T]]) -> Callable[P, T]:
    """Gives its result under `Client`, and a coroutine under `AsyncClient`. See `is_blocking`."""
    return _for_both_clients(function, run_blocking)


def streaming(function: Callable[P, AsyncGenerator[T]]) -> Callable[P, Generator[T, None, None]]:
    """Read with `for` under `Client`, and with `async for` under `AsyncClient`."""
    return _for_both_clients(function, iterate_blocking)


def is_blocking(*arguments: Any) -> bool:
    """The first argument that belongs to a client decides, such as a tree, a node or a search."""
    return next((bool(each._transport.blocking) for each in arguments if hasattr(each, "_transport")), True)


async def resolve(result: T | Awaitable[T]) -> T:
    """What an operation or a user's function gave, awaited if it has to be."""
    return await result if inspect.isawaitable(result) else result


def _for_both_clients(function: Callable[..., T], if_blocking: Callable[[T], object]) -> Callable[..., Any]:
    @functools.wraps(function)
    def wrapper(*arguments: Any, **options: Any) -> Any:
        work = function(*arguments, **options)
        return if_blocking(work) if is_blocking(*arguments, *options.values()) else work

    return wrapper


def run_blocking(work: Awaitable[T]) -> T:
    """Run a coroutine that never suspends."""
    try:
        work.__await__().send(None)
    except StopIteration as finished:
        result: T = finished.value
        return result
    raise RuntimeError("a blocking operation tried to suspend")


def iterate_blocking(items: AsyncGenerator[T]) -> Generator[T, None, None]:
    try:
        while True:
            try:
                yield run_blocking(anext(items))
            except StopAsyncIteration:
                return
    finally:
        run_blocking(items.aclose())
