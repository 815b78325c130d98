"""Running cells, in the supervisor's child process."""

from __future__ import annotations

import ast
import builtins
import json
import linecache
import os
import re
import signal
import socket
import sys
import types
from _thread import allocate_lock
from contextlib import suppress
from typing import Any

from . import results

DONE = b'{"type": "done"}\n'
_IS_COROUTINE = 0x80

_send_lock = allocate_lock()
_channel: socket.socket


def encode(kind: str, **fields: Any) -> bytes:
    return json.dumps({"type": kind, **fields}).encode() + b"\n"


def display(*values: Any, main: bool = False) -> None:
    for value in values:
        _send(encode("result", is_main_result=main, **results.formats(value)))


def show_figures(*_: Any, already_shown: Any = None, **__: Any) -> None:
    pyplot = sys.modules["matplotlib.pyplot"]
    try:
        for figure in map(pyplot.figure, pyplot.get_fignums()):
            if figure is not already_shown and figure.axes:
                display(figure)
    finally:
        pyplot.close("all")


class _PythonRunner:
    def __init__(self) -> None:
        self._main = sys.modules["__main__"] = types.ModuleType("__main__")
        self._loop: Any = None
        sys.argv[:] = [""]
        sys.path.insert(0, "")
        sys.meta_path.insert(0, self)
        vars(builtins)["display"] = display

    def find_spec(self, name: str, *_: Any, **__: Any) -> None:
        """Chooses pyplot's back end as it is imported. A variable would reach subprocesses too."""
        if name == "matplotlib.pyplot":
            sys.modules["matplotlib"].rcParams["backend"] = f"module://{__package__}.backend"

    def run(self, code: str, count: int, variables: dict[str, str]) -> None:
        before = {name: os.environ.get(name) for name in variables}
        os.environ.update(variables)
        try:
            self._run(code.lstrip("\ufeff"), f"<cell {count}>")
        finally:
            for name, value in before.items():
                os.environ.pop(name, None)
                os.environ.update({} if value is None else {name: value})

    def _run(self, code: str, name: str) -> None:
        linecache.cache[name] = len(code), None, code.splitlines(True), name
        tree, value = _parse(code, name), None
        last = tree.body[-1] if tree.body else None
        if isinstance(last, ast.Expr):
            tree.body.pop()
        try:
            self._evaluate(tree, name, "exec")
            if isinstance(last, ast.Expr):
                value = self._evaluate(ast.Expression(last.value), name, "eval")
            if value is not None and not code.rstrip().endswith(";"):
                vars(self._main)["_"] = value
                display(value, main=True)
        finally:
            if "matplotlib.pyplot" in sys.modules:
                show_figures(already_shown=value)

    def _evaluate(self, tree: Any, name: str, mode: str) -> Any:
        code = compile(tree, name, mode, ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
        value = eval(code, vars(self._main))
        if not code.co_flags & _IS_COROUTINE:
            return value
        import asyncio

        self._loop = self._loop or asyncio.new_event_loop()
        task = self._loop.create_task(value)
        try:
            return self._loop.run_until_complete(task)
        finally:
            task.cancel()


class _BashRunner:
    def __init__(self) -> None:
        import subprocess
        import tempfile

        self._script = tempfile.TemporaryFile()  # noqa: SIM115 (it lasts as long as the process)
        self._statuses, self._report = os.pipe()
        self._shell = subprocess.Popen(["bash"], stdin=subprocess.PIPE, pass_fds=[self._script.fileno(), self._report])
        os.close(self._report)

    def run(self, code: str, count: int, variables: dict[str, str]) -> None:
        import select
        import shlex

        self._script.truncate(0)
        os.pwrite(self._script.fileno(), code.lstrip("\ufeff").replace("\r\n", "\n").encode(), 0)
        assignments = " ".join(f"{name}={shlex.quote(value)}" for name, value in variables.items())
        source = f"{assignments} source /dev/fd/{self._script.fileno()} </dev/null"
        command = f"trap 'return 130 2>/dev/null' INT; {source}; echo $? >&{self._report}\n"
        assert self._shell.stdin
        os.write(self._shell.stdin.fileno(), command.encode())
        signal.signal(signal.SIGINT, _ignore)  # The shell gets it too, and then reports.
        while not select.select([self._statuses], [], [], 1)[0] and self._shell.poll() is None:
            pass
        if self._shell.poll() is not None or not (status := os.read(self._statuses, 64)):
            os._exit(self._shell.wait() % 256)
        if int(status):
            _send(encode("error", name="ExitStatus", value=str(int(status)), traceback=""))


def serve(channel: socket.socket, language: str) -> None:
    global _channel
    _channel = channel
    signal.signal(signal.SIGINT, _ignore)
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(encoding="utf-8", errors="backslashreplace", line_buffering=True)  # type: ignore[union-attr]
    runner, pid = _BashRunner() if language == "bash" else _PythonRunner(), os.getpid()
    for count, text in enumerate(channel.makefile("rb"), 1):
        cell = json.loads(text)
        _send(encode("number_of_executions", execution_count=count))
        try:
            try:
                signal.signal(signal.SIGINT, signal.default_int_handler)
                runner.run(cell["code"], count, cell["env"])
            finally:
                signal.signal(signal.SIGINT, _ignore)
                if os.getpid() != pid:  # The cell forked.
                    os._exit(0)
        except BaseException as error:
            _send(encode("error", **_describe(error)))
        _send(DONE)


def _ignore(*_: Any) -> None:
    """Unlike SIG_IGN, this is not inherited."""


def _send(event: bytes) -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    with _send_lock:
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])  # An interrupt must not cut a line short.
        try:
            _channel.sendall(event)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _parse(code: str, name: str) -> ast.Module:
    """Notebooks' `!command`, `%pip`, `%cd` and `%matplotlib` lines are understood too."""
    while True:
        try:
            return ast.parse(code, name)
        except SyntaxError as error:
            lines, number = code.split("\n"), (error.lineno or 0) - 1
            magic = re.match(r"(\s*)(!|%(?=pip )|%cd |%matplotlib\b)(.*)", "".join(lines[number : number + 1]))
            if not magic:
                raise
            indent, kind, rest = magic.groups()
            action = f"_ = __import__('os').{'chdir' if kind == '%cd ' else 'system'}({rest.strip()!r})"
            lines[number] = indent + ("pass" if kind == "%matplotlib" else action)
            code = "\n".join(lines)


def _describe(error: BaseException) -> dict[str, str]:
    import traceback

    frames = error.__traceback__
    while frames and not frames.tb_frame.f_code.co_filename.startswith("<cell"):
        frames = frames.tb_next
    value = "<unprintable>"
    with suppress(Exception):
        value = str(error)
    trace = "".join(traceback.format_exception(type(error), error, frames))
    return {"name": type(error).__name__, "value": value, "traceback": trace}
