"""When to ask a registry again."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime

import httpx

from storage.oci.errors import RegistryUnavailable

Pause = Callable[[float, str], None]
"""Waits that many seconds. The text says why."""

_PAUSES = 0.2, 1, 3
"""Seconds before each further try."""
_MOST_WAITS = 8
_RATE_LIMIT_FIX = (
    "try again later, log in with `docker login` for a higher limit, or set TREESEARCH_REGISTRY_MIRRORS on the server"
)


class TransientFailure(Exception):
    """A reply that a later try may not get. Its text is the whole message, for when none does."""

    def __init__(self, message: str, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after

    @classmethod
    def of(cls, name: str, reply: httpx.Response) -> "TransientFailure":
        seconds = _retry_after(reply.headers)
        asked = "" if seconds is None else f", and asks for a wait of {seconds:.0f} s"
        if reply.status_code == 429:
            return cls(f"{name} has reached its rate limit{asked}; {_RATE_LIMIT_FIX}", seconds)
        return cls(f"{name} answered {reply.status_code} {reply.reason_phrase}{asked}; try again later", seconds)


class Retries:
    """The tries of one download. The waits that a registry asks for may add up to `patience` seconds."""

    def __init__(self, name: str, pause: Pause, patience: float) -> None:
        self._name, self._pause, self._patience = name, pause, patience
        self.progressed()

    def progressed(self) -> None:
        """Only failures in a row count."""
        self._pauses, self._waits = iter(_PAUSES), 0

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Swallows a passing fault after a pause, while there are pauses left."""
        try:
            yield
        except TransientFailure as error:
            self._wait(str(error), error.retry_after)
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            message = f"no answer from {self._name} ({error}); check its address, or try again later"
            if isinstance(error, httpx.ConnectTimeout):
                raise RegistryUnavailable(message) from error
            self._wait(message, None)

    def _wait(self, message: str, asked: float | None) -> None:
        if asked is None:
            seconds = next(self._pauses, None)
        else:
            seconds = max(asked, _PAUSES[0])
            self._patience, self._waits = self._patience - seconds, self._waits + 1
        if seconds is None or (asked is not None and (self._patience < 0 or self._waits > _MOST_WAITS)):
            raise RegistryUnavailable(message)
        self._pause(seconds, message.rpartition("; ")[0])


def _retry_after(headers: httpx.Headers) -> float | None:
    """It is a number of seconds, or a date by the registry's own clock."""
    text = headers.get("retry-after", "").strip()
    if text.replace(".", "", 1).isdecimal():
        return float(text)
    now = time.time()
    with suppress(ValueError, OverflowError):
        now = parsedate_to_datetime(headers.get("date", "")).timestamp()
    with suppress(ValueError, OverflowError):
        return max(float(parsedate_to_datetime(text).timestamp()) - now, 0)
    return None
