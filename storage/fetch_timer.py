"""How long a guest's reads have waited for other machines. Its clock runs on meanwhile."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_current: ContextVar["FetchTimer | None"] = ContextVar("fetch_timer", default=None)


class FetchTimer:
    """One disk's. One thread at a time reads for it, and any may ask for `seconds`."""

    def __init__(self) -> None:
        self._state: tuple[float, float | None] = 0, None
        """The seconds of the fetches that have ended, and when the present one began."""

    @property
    def seconds(self) -> float:
        total, since = self._state
        return total if since is None else total + time.monotonic() - since

    @contextmanager
    def counting(self) -> Iterator[None]:
        """Count what this thread fetches in the block."""
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


@contextmanager
def fetching() -> Iterator[None]:
    """Around a request to a peer, a repository or a registry."""
    timer = _current.get() or FetchTimer()
    timer._state = timer.seconds, time.monotonic()
    try:
        yield
    finally:
        timer._state = timer.seconds, None
