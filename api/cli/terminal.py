"""Joins a process in a sandbox to this program's own input and output."""

import os
import signal
import sys
import termios
import threading
import tty
from base64 import b64decode, b64encode
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from queue import SimpleQueue

from api.cli.envd import Envd, Json
from treesearch import TreesearchError, Unreachable

DETACH_KEY = b"\x1d"
"""Ctrl-]."""


def window() -> Json:
    columns, lines = os.get_terminal_size(0)
    return {"size": {"cols": columns or 80, "rows": lines or 24}}


def follow(envd: Envd, events: Iterator[Json], on_terminal: bool) -> int | None:
    """The process's exit status, as a shell would give it, or None if the user detached from it."""
    process = next(events)["start"]
    with ExitStack() as stack:
        try:
            if on_terminal:
                stack.enter_context(_raw(lambda: envd.call("Update", process=process, pty=window())))
            _in_background(lambda: _send_input(envd, process, on_terminal))
            for event in events:
                for name, data in event.get("data", {}).items():
                    stream = sys.stderr if name == "stderr" else sys.stdout
                    stream.buffer.write(b64decode(data))
                    stream.buffer.flush()
                if "end" in event:
                    return _status(event["end"])
        except (KeyboardInterrupt, BrokenPipeError) as error:
            if on_terminal:
                return None
            envd.call("SendSignal", process=process, signal="SIGNAL_SIGTERM")
            if isinstance(error, BrokenPipeError):
                raise
            return 128 + signal.SIGINT
    raise Unreachable("the server ended the stream before the command had ended")


def _send_input(envd: Envd, process: Json, on_terminal: bool) -> None:
    while (on_terminal or not os.isatty(0)) and (data := os.read(0, 1 << 18)):
        data, detach, _ = data.partition(DETACH_KEY) if on_terminal else (data, b"", b"")
        if data:
            envd.call("SendInput", process=process, input={"pty" if on_terminal else "stdin": b64encode(data).decode()})
        if detach:
            return signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
    if not on_terminal:
        envd.call("CloseStdin", process=process)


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
        _in_background(resizing)
        yield
    finally:
        changes.put(False)
        termios.tcsetattr(0, termios.TCSADRAIN, saved)


def _in_background(work: Callable[[], None]) -> None:
    def run() -> None:
        with suppress(TreesearchError, OSError, RuntimeError):  # The process has ended, which its events tell.
            work()

    threading.Thread(target=run, daemon=True).start()


def _status(end: Json) -> int:
    if (code := end.get("exitCode", 0)) >= 0:
        return int(code)
    # The protocol names the signal only in words.
    words = {(signal.strsignal(number) or "").lower().partition(":")[0]: number for number in signal.Signals}
    return 128 + words.get(end["status"].removeprefix("signal: "), signal.SIGKILL)
