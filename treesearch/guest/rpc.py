"""Calling envd's operations. Whatever runs in a guest can forge a reply, so each is checked against its type."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, Protocol, Self, TypeVar

from pydantic import TypeAdapter, ValidationError

from storage.concurrency import alongside, in_thread
from treesearch.errors import GuestDied

T = TypeVar("T")

SLOW = 600
"""The deadline, in seconds, of an operation that may go over many files."""

_adapter = cache(TypeAdapter)


class Call(Protocol):
    """The way to one guest's envd. After `deadline` seconds without a reply, the guest counts as hung."""

    async def __call__(self, operation: str, deadline: float | None, /, **arguments: Any) -> Any: ...


def with_deadline(call: Call, seconds: float | None) -> Call:
    """Gives every operation this deadline in place of its own."""
    return lambda operation, _, /, **arguments: call(operation, seconds, **arguments)


class TimeLimit:
    """For work of many operations. It never cuts one short, since envd would carry on with it."""

    def __init__(self, call: Call, clock: Callable[[], float], seconds: float) -> None:
        self._call, self._clock, self._end = call, clock, clock() + seconds

    async def call(self, operation: str, deadline: float | None, /, **arguments: Any) -> Any:
        """Once the time is up, raises `TimeoutError` for all but the removal of a half-written file."""
        if self._clock() > self._end and operation != "abandon":
            raise TimeoutError
        return await self._call(operation, deadline, **arguments)

    def lift(self) -> None:
        """For what must not be left half done."""
        self._end = math.inf


@dataclass(frozen=True)
class Rpc:
    """An old envd refuses an argument that it does not know, even None: send those in `envd.features` only at need."""

    _call: Call

    async def tell(self, operation: str, deadline: float | None = 60, /, **arguments: Any) -> None:
        """For an operation whose reply is not used."""
        await self._call(operation, deadline, **arguments)

    async def ask(self, shape: type[T], operation: str, deadline: float | None = 60, /, **arguments: Any) -> T:
        return _checked(shape, await self._call(operation, deadline, **arguments))

    async def ask_bulk(self, shape: type[T], operation: str, /, **arguments: Any) -> T:
        """For a reply that takes long to make, and too long to check on the event loop."""
        return await in_thread(_checked, shape, await self._call(operation, SLOW, **arguments))


@dataclass
class Held:
    """A socket or a watcher. envd keeps it while a `hold` call waits on it, which is within `async with`."""

    _rpc: Rpc
    name: str

    async def __aenter__(self) -> Self:
        self._holding = alongside(self._rpc.tell("hold", None, name=self.name))
        await self._holding.__aenter__()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._holding.__aexit__(None, None, None)


def malformed() -> GuestDied:
    return GuestDied("envd's reply is malformed")


def _checked(shape: type[T], reply: Any) -> T:
    try:
        return _adapter(shape).validate_python(reply)  # type: ignore[no-any-return, arg-type]
    except ValidationError as error:
        raise malformed() from error
