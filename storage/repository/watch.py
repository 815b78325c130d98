"""Telling a silent repository from a busy one, so that nobody sits out the minutes of boto3's retries.

Whoever has waited a moment sends probes beside its call. While those are answered, the call may take its time.
"""

import copy
import itertools
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import wait
from functools import cache
from typing import Any, BinaryIO, TypeVar

from storage.concurrency import start_thread
from storage.errors import Misconfigured, Unavailable
from storage.repository.contract import ObjectInfo, Repository
from storage.repository.layout import KEY

T = TypeVar("T")

PROBE_SECONDS = 0.5
_GIVE_UP_SECONDS = 10
_MAX_PROBES = 64
"""A probe that hangs must not keep a new one from finding that the repository is back."""


class WatchedRepository:
    """A `Repository` whose calls raise `Unavailable` once it has been silent for ten seconds.

    A write that has begun is never given up, since it could still land after a later one.
    """

    def __init__(self, repository: Repository) -> None:
        self._repository, self._lock = repository, threading.Lock()
        self._probes = threading.Semaphore(_MAX_PROBES)
        self._sent = self._answered = 0
        self._next_probe, self._cause = 0.0, ""
        self.was_found = True
        """False if the last answer was a refusal, or that there is no repository in that place."""

    def __str__(self) -> str:
        return str(self._repository)

    def __reduce__(self) -> tuple[Any, ...]:
        """The disk server gets the bare one. A read that it gave up would be an I/O error, which ruins a sandbox."""
        return copy.copy, (self._repository,)

    @property
    def silence(self) -> float:
        """In seconds. It counts probes, since time in which this process stood still is no silence of the other end."""
        return (self._sent - self._answered) * PROBE_SECONDS

    def probe(self) -> None:
        """Returns at once. All callers together send one in `PROBE_SECONDS`."""
        with self._lock:
            if time.monotonic() >= self._next_probe:
                self._next_probe, self._sent = time.monotonic() + PROBE_SECONDS, self._sent + 1
                if self._probes.acquire(blocking=False):
                    start_thread(self._probe, self._sent)

    def pauses(self, patience: float) -> Iterator[float]:
        """How long to wait for a call, again and again, until the silence has lasted for `patience` seconds.

        If it has already, the call still gets a fifth of that, in case the repository is just back.
        """
        for count in itertools.count(1):
            yield (pause := PROBE_SECONDS / 2)
            self.probe()
            if self.silence >= patience and count * pause >= patience / 5:
                raise Unavailable(self._cause or f"the repository {self} does not answer; try again when it is back")

    def put(self, key: str, content: BinaryIO) -> None:
        self._unless_silent().put(key, content)

    def create(self, key: str, content: bytes) -> bool:
        return self._unless_silent().create(key, content)

    def delete(self, keys: Iterable[str]) -> None:
        self._unless_silent().delete(keys)

    def read(self, key: str, offset: int = 0, length: int | None = None) -> bytes:
        return self._watching(self._unless_silent().read, key, offset, length)

    def stat(self, key: str) -> ObjectInfo | None:
        return self._watching(self._unless_silent().stat, key)

    def entries(self, folder: str) -> list[ObjectInfo]:
        return self._watching(self._unless_silent().entries, folder)

    def _unless_silent(self) -> Repository:
        pauses = self.pauses(_GIVE_UP_SECONDS)
        while self.silence >= _GIVE_UP_SECONDS:
            time.sleep(next(pauses))
        return self._repository

    def _watching(self, read: Callable[..., T], *arguments: object) -> T:
        sent, reading, pauses = self._sent, start_thread(read, *arguments), self.pauses(_GIVE_UP_SECONDS)
        while not reading.done():
            wait([reading], next(pauses))
        result = reading.result()
        self._note_answer(sent)
        return result

    def _probe(self, number: int) -> None:
        try:
            try:
                self.was_found = bool(self._repository.stat(KEY))
            except Misconfigured:  # That is an answer, and the caller's own call will tell what is wrong.
                self.was_found = False
            self._note_answer(number)
        except Unavailable as error:
            self._cause = str(error)
        finally:
            self._probes.release()

    def _note_answer(self, number: int) -> None:
        with self._lock:
            self._answered, self._cause = max(self._answered, number), ""


@cache
def watched(repository: Repository) -> WatchedRepository:
    """One for the whole process, so that what one caller has found out spares the others the wait."""
    return WatchedRepository(repository)
