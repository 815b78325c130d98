"""The one event loop. With nothing to time, it sleeps in the kernel and writes no memory."""

import select
import time
from collections.abc import Callable

READABLE, WRITABLE, ON_CHANGE = select.EPOLLIN, select.EPOLLOUT, select.EPOLLET

Callback = Callable[[], object]

_poller = select.epoll()
_watchers: dict[int, Callback] = {}
_timers: dict[Callback, float] = {}


class Waiter:
    """Something that an operation waits for by yielding it."""

    def __init__(self) -> None:
        self.waiters: list[Callback] = []

    def fire(self) -> None:
        waiters, self.waiters = self.waiters, []
        for wake in waiters:
            wake()


def watch(descriptor: int, callback: Callback, events: int = READABLE) -> None:
    """Call back while the descriptor is ready, and at times when it is not: it must be non-blocking."""
    if descriptor in _watchers:
        _poller.modify(descriptor, events)
    else:
        _poller.register(descriptor, events)
    _watchers[descriptor] = callback


def unwatch(descriptor: int) -> None:
    if _watchers.pop(descriptor, None):
        _poller.unregister(descriptor)


def schedule(callback: Callback, seconds: float) -> None:
    """Call back once, after that much of the guest's running time. Replaces any earlier time for that callback."""
    _timers[callback] = time.monotonic() + seconds


def unschedule(callback: Callback) -> None:
    _timers.pop(callback, None)


def run() -> None:
    while True:
        try:
            _turn()
        except Exception as error:  # If process 1 exits, the kernel panics.
            print(f"envd: {error!r}")


def _turn() -> None:
    wait = None
    if _timers:
        soonest = min(_timers, key=_timers.__getitem__)
        wait = min(_timers[soonest] - time.monotonic(), 86400)
        if wait <= 0:
            del _timers[soonest]
            soonest()
            return
    for ready, _ in _poller.poll(wait, 16):
        if callback := _watchers.get(ready):
            callback()
