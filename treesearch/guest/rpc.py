"""Calling envd's operations. Whatever runs in a guest can forge a reply, so each is checked against its type."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any, Protocol, Self, TypeVar

from pydantic import TypeAdapter, ValidationError

from storage.concurrency import in_thread
from treesearch.errors import GuestDied, TreesearchError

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


class Held:
    """Something that envd keeps for as long as a call waits on it, which is within `async with`."""

    def __init__(self, rpc: Rpc, operation: str, **arguments: Any) -> None:
        self._rpc, self._operation, self._arguments = rpc, operation, arguments

    async def __aenter__(self) -> Self:
        self._waiting = asyncio.create_task(self._wait())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._waiting.cancel()
        await asyncio.wait([self._waiting])

    async def _wait(self) -> None:
        with suppress(TreesearchError):  # If the VM has ended, the block's own calls say so.
            await self._rpc.tell(self._operation, None, **self._arguments)


def malformed() -> GuestDied:
    return GuestDied("envd's reply is malformed")


def _checked(shape: type[T], reply: Any) -> T:
    try:
        return _adapter(shape).validate_python(reply)  # type: ignore[no-any-return, arg-type]
    except ValidationError as error:
        raise malformed() from error
