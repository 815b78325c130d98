"""Streamed commands and uploads, as the actions and results that a sandbox's next node holds."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from treesearch.models.actions import as_files
from treesearch.sandboxes.history import History, RecordedAction

MAX_FILE = 16 << 10
"""Of a larger upload, only the size is kept."""
_KILLED = 137
_EARLY = 0.5
"""Seconds by which a client's own timer may beat ours."""


def command(argv: list[str], env: Iterable[str] = (), **options: Any) -> dict[str, Any]:
    """Only the names of its variables, since those are how one command is handed a secret, and nodes get exported."""
    options["env"] = dict.fromkeys(env)
    return {"run": argv} | {name: value for name, value in options.items() if value}


def upload(path: str, data: bytes | None, size: int, user: str | None) -> dict[str, Any]:
    content: Any = {"omitted": size}
    if data is not None and len(data) <= MAX_FILE:
        try:
            content = data.decode()
        except UnicodeDecodeError:
            content = data
    return {"write": as_files({path: content})} | ({"user": user} if user else {})


class Recording:
    """One client's view of a step that is under way."""

    def __init__(self, history: History, step: RecordedAction | None, pid: int | None = None) -> None:
        self._history, self._step, self._pid = history, step, pid

    @contextmanager
    def until(self, deadline: float | None) -> Iterator[None]:
        """For a command that is killed at `deadline`, when its stream ends too."""
        try:
            yield
        finally:
            if deadline and time.monotonic() > deadline - _EARLY:
                self.end(_KILLED, timed_out=True)

    def add(self, chunks: list[tuple[Any, bytes]], offset: int) -> None:
        """Output that ends at `offset`."""
        if not (step := self._step) or step.result:
            return
        at = offset - sum(len(data) for _, data in chunks)
        step.truncated |= at > step.offset
        for stream, data in chunks:
            step.add("stderr" if stream == "stderr" else "stdout", data[max(step.offset - at, 0) :])
            at += len(data)
        step.offset = max(step.offset, offset)

    def end(self, exit_code: int, timed_out: bool = False) -> None:
        if self._step:
            self._history.end(self._step, self._step.so_far(exit_code=exit_code, timed_out=timed_out), self._pid)
