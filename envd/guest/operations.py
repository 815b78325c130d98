"""The table of what the host can ask for."""

from collections.abc import Callable, Generator
from typing import Any, TypeVar

from envd.guest.loop import Callback, Waiter

Fields = dict[str, Any]
Result = TypeVar("Result")
Waiting = Generator[Waiter, None, Result]
Handler = TypeVar("Handler", bound=Callable[..., Any])

HANDLERS: dict[str, Callable[..., Any]] = {}


def operation(name: str) -> Callable[[Handler], Handler]:
    """Register a function that takes the request's arguments and returns its reply, or raises OSError or Refused.

    It must not block. To wait, it is a generator that yields a `Waiter`; it is closed if the host stops caring.
    """

    def register(handler: Handler) -> Handler:
        assert name not in HANDLERS, f"two operations are named {name!r}"
        HANDLERS[name] = handler
        return handler

    return register


class AckedReply:
    """A reply whose handler needs to hear that it reached the host."""

    def __init__(self, value: Any, on_ack: Callback) -> None:
        self.value = value
        self.on_ack = on_ack
