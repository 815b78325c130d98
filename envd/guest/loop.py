"""The one event loop. With nothing to time, it sleeps in the kernel and writes no memory."""

import select
import time
from collections.abc import Callable

from envd.guest import kernel

READABLE, WRITABLE, ON_CHANGE = select.EPOLLIN, select.EPOLLOUT, select.EPOLLET

Callback = Callable[[], object]

_LONGEST_WAIT = 1.0 if kernel.GVISOR else 86400
"""gVisor's clock runs on while a guest is stored. Only a wait that ends far too late shows that it was."""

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
    if _timers:
        soonest, now = min(_timers, key=_timers.__getitem__), time.monotonic()
        if (wait := min(_timers[soonest] - now, _LONGEST_WAIT)) <= 0:
            del _timers[soonest]
            soonest()
            return
        events = _poller.poll(wait, 16)
        if kernel.GVISOR and (stored := time.monotonic() - now - wait) > _LONGEST_WAIT:
            for timer in _timers:
                _timers[timer] += stored
    else:
        events = _poller.poll(None, 16)
    for ready, _ in events:
        if callback := _watchers.get(ready):
            callback()
