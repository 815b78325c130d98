"""When the host kept a guest waiting. The guest's clock runs on meanwhile, so a timeout may not be its own doing."""

import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar

Span = tuple[float, float]
"""A start and an end on the monotonic clock, which a host's processes share."""

GRACE = 1.0
"""Seconds that something quick may take on a busy host before that counts as a stall."""
HEARTBEAT = 0.2
"""Seconds that a thread or an event loop sleeps, to see if it wakes on time."""
_KEPT = 10_000

_current: ContextVar["Stalls | None"] = ContextVar("stalls", default=None)


class Stalls:
    """Those of one part of the host. Any thread may record or read them."""

    def __init__(self) -> None:
        self._ended: deque[Span] = deque(maxlen=_KEPT)
        self._ongoing: dict[object, tuple[float, float]] = {}

    @contextmanager
    def during(self, grace: float = 0) -> Iterator[None]:
        """The whole block is a stall, if it lasts over `grace` seconds."""
        self._ongoing[key := object()] = (start := time.monotonic()), grace
        try:
            yield
        finally:
            if (end := time.monotonic()) - start > grace:
                self._ended.append((start, end))
            del self._ongoing[key]

    @property
    def ongoing(self) -> float:
        """The seconds that the present one has lasted, or 0."""
        return max((end - start for start, end in self._present()), default=0)

    def since(self, began: float) -> list[Span]:
        """With those that are still going on. They may overlap."""
        return [(max(start, began), end) for start, end in (*self._present(), *self._ended.copy()) if end > began]

    @contextmanager
    def counting_fetches(self) -> Iterator[None]:
        """Whatever this thread fetches in the block is a stall."""
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def follow_stops(self, pid: int, on_stop: Callable[[], object] = lambda: None) -> None:
        """A child stalls from a signal that stops it until SIGCONT. Blocks until it has ended, and does not reap it."""
        with suppress(ChildProcessError):
            while os.waitid(os.P_PID, pid, os.WSTOPPED | os.WNOWAIT):
                with self.during():
                    on_stop()
                    os.waitid(os.P_PID, pid, os.WCONTINUED | os.WNOWAIT)

    def _present(self) -> list[Span]:
        now = time.monotonic()
        return [(start, now) for start, grace in self._ongoing.copy().values() if now - start > grace]


def fetching() -> AbstractContextManager[None]:
    """Around a request to a peer, a repository or a registry."""
    return stalls.during() if (stalls := _current.get()) else nullcontext()


def total(spans: Iterable[Span]) -> float:
    """The seconds that any of them covers."""
    seconds = reached = 0.0
    for start, end in sorted(spans):
        seconds += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return seconds
