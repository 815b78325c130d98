"""A code cell's events, as the result that a sandbox's next node holds."""

import json

from treesearch.models.actions import MAX_OUTPUT
from treesearch.sandboxes import History, RecordedAction


class CellRecording:
    def __init__(self, history: History, action: dict[str, str]) -> None:
        self._history, self._step = history, history.begin(RecordedAction(action))
        self._line = bytearray()
        self._exit_code = 0

    def add_events(self, data: bytes) -> None:
        """The code interpreter's, one JSON object to a line."""
        *ends, rest = data.split(b"\n")
        for end in ends:
            self._add_event(bytes(self._line + end))
            self._line.clear()
        self._line += rest[: max(MAX_OUTPUT - len(self._line), 0)]

    def _add_event(self, line: bytes) -> None:
        if line.startswith(b'{"type": "error"'):
            self._exit_code = 1
        try:
            event = json.loads(line)
        except (ValueError, RecursionError):
            self._step.truncated = True
            return
        stream, output = "stdout", ""
        match event:
            case {"type": "stdout" | "stderr" as stream, "text": str(output)}:
                pass
            case {"type": "result", "text": str(text)}:
                output = f"{text}\n"
            case {"type": "error", "name": "ExitStatus", "value": str(code)} if code in map(str, range(1, 256)):
                self._exit_code = int(code)
            case {"type": "error", "name": name, "value": value, "traceback": trace}:
                stream, output = "stderr", str(trace or f"{name}: {value}\n")
            case {"type": "end_of_execution"}:
                self._history.end(self._step, self._step.so_far(exit_code=self._exit_code))
        self._step.add(stream, output.encode(errors="replace"))
