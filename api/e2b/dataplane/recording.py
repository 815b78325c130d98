"""E2B's commands, cells and uploads, as the actions and results that a sandbox's next node holds."""

import json
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from api.e2b.common import Json
from treesearch.models.actions import MAX_OUTPUT, as_files
from treesearch.sandboxes import History, RecordedAction

MAX_FILE = 16 << 10
"""Of a larger upload, only the size is kept."""
_KILLED = 137
_EARLY = 0.5
"""Seconds by which a client's own timer may beat ours."""


def command(argv: list[str], env: Iterable[str] = (), **options: Any) -> Json:
    """Only the names of its variables, since those are how one command is handed a secret, and nodes get exported."""
    options["env"] = dict.fromkeys(env)
    return {"run": argv} | {name: value for name, value in options.items() if value}


def upload(path: str, data: bytes | None, size: int, user: str) -> Json:
    content: Any = {"omitted": size}
    if data is not None and len(data) <= MAX_FILE:
        try:
            content = data.decode()
        except UnicodeDecodeError:
            content = data
    return {"write": as_files({path: content}), "user": user}


class Recording:
    """One client's view of a step that is under way."""

    def __init__(self, history: History, step: RecordedAction | None, pid: int | None = None) -> None:
        self._history, self._step, self._pid = history, step, pid
        self._line = bytearray()
        self._exit_code = 0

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

    def add_events(self, data: bytes) -> None:
        """The code interpreter's, one JSON object to a line."""
        *ends, rest = data.split(b"\n")
        for end in ends:
            self._add_event(bytes(self._line + end))
            self._line.clear()
        self._line += rest[: max(MAX_OUTPUT - len(self._line), 0)]

    def _add_event(self, line: bytes) -> None:
        assert self._step
        if line.startswith(b'{"type": "error"'):
            self._exit_code = 1
        try:
            event = json.loads(line)
        except (ValueError, RecursionError):
            self._step.truncated = True
            return
        stream, said = "stdout", ""
        match event:
            case {"type": "stdout" | "stderr" as stream, "text": str(said)}:
                pass
            case {"type": "result", "text": str(text)}:
                said = f"{text}\n"
            case {"type": "error", "name": "ExitStatus", "value": str(code)} if code in map(str, range(1, 256)):
                self._exit_code = int(code)
            case {"type": "error", "name": name, "value": value, "traceback": trace}:
                stream, said = "stderr", str(trace or f"{name}: {value}\n")
            case {"type": "end_of_execution"}:
                self.end(self._exit_code)
        self._step.add(stream, said.encode(errors="replace"))

    def end(self, exit_code: int, timed_out: bool = False) -> None:
        if self._step:
            self._history.end(self._step, self._step.so_far(exit_code=exit_code, timed_out=timed_out), self._pid)
