"""Runs a process in a sandbox, joined to this program's own input and output."""

import os
import signal
import sys
import termios
import threading
import tty
from base64 import b64encode
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from queue import SimpleQueue
from typing import Any

from treesearch import NotFound, Sandbox
from treesearch.algorithms.jobs import in_background
from treesearch.sdk.operations import iterate_blocking, run_blocking
from treesearch.sdk.processes import stream_process

_DETACH_KEY = b"\x1d"
"""Ctrl-]."""


class RemoteProcess:
    def __init__(self, box: Sandbox, on_terminal: bool, env: dict[str, str], **fields: Any) -> None:
        """Starts it, or attaches to it. `fields` are those of `StartProcess`."""
        self._box, self._on_terminal = box, on_terminal
        if on_terminal:  # The guest may not know this terminal's own type, but every image knows xterm.
            env, fields["terminal"] = {"TERM": "xterm-256color"} | env, _terminal_size()
        self._lines = iterate_blocking(stream_process(box, **fields, env=env, stdin=True))
        first = next(self._lines)
        self._pid: int = first["pid"]
        self.attached: bool = first["attached"]

    def follow(self) -> int:
        """Its exit status, as a shell would give it, or 0 if the user detached from it."""
        with ExitStack() as stack:
            try:
                if self._on_terminal:
                    stack.enter_context(_raw(lambda: self._control(terminal=_terminal_size())))
                in_background(self._send_input)  # Whatever goes wrong there ends the output too.
                return self._show_output()
            except (KeyboardInterrupt, BrokenPipeError) as error:
                if self._on_terminal:
                    return 0
                self._control(signal=signal.SIGTERM)
                if isinstance(error, BrokenPipeError):
                    raise
                return 128 + signal.SIGINT

    def _show_output(self) -> int:
        for line in self._lines:
            for name, stream in (("stdout", sys.stdout), ("stderr", sys.stderr)):
                if line[name]:
                    stream.buffer.write(line[name])
                    stream.buffer.flush()
        return int(line["exit_code"])

    def _send_input(self) -> None:
        # If this program began with its input closed, descriptor 0 is now a connection to the server.
        has_input = self._on_terminal or (sys.stdin is not None and not os.isatty(0))
        while has_input and (data := os.read(0, 1 << 18)):
            data, detach, _ = data.partition(_DETACH_KEY) if self._on_terminal else (data, b"", b"")
            if data:
                self._control(stdin=b64encode(data).decode())
            if detach:
                return signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
        if not self._on_terminal:
            self._control(close_stdin=True)

    def _control(self, **fields: Any) -> None:
        with suppress(NotFound):  # It has ended, which its output tells.
            run_blocking(self._box._call("POST", f"/processes/{self._pid}", fields))


def _terminal_size() -> dict[str, int]:
    columns, lines = os.get_terminal_size(0)
    return {"cols": columns or 80, "rows": lines or 24}


@contextmanager
def _raw(resize: Callable[[], object]) -> Iterator[None]:
    """Every key goes to the guest, Ctrl-C too, and so does the window's size."""
    changes: SimpleQueue[bool] = SimpleQueue()  # The one kind of queue that a signal handler may use.

    def resizing() -> None:
        while changes.get():
            resize()

    saved = termios.tcgetattr(0)
    signal.signal(signal.SIGWINCH, lambda *_: changes.put(True))
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        tty.setraw(0, termios.TCSADRAIN)
        resize()
        in_background(resizing)
        yield
    finally:
        changes.put(False)
        termios.tcsetattr(0, termios.TCSADRAIN, saved)
