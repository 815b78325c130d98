"""Processes that outlive the request that started them. They belong to envd, so they outlive connections too."""

import fcntl
import os
import struct
import termios
import time
from contextlib import ExitStack
from functools import partial

from envd.guest import defaults, terminals
from envd.guest.children import Child, FileAction
from envd.guest.operations import AckedReply, Fields, Waiting, operation
from envd.guest.output_buffer import OutputBuffer
from envd.guest.pipes import PipeWriter
from envd.protocol import Refused

_REMEMBERED = 32
_UNCOLLECTED_FOR = 60.0
"""Seconds for which a process whose end nobody has heard of is remembered beyond that number."""
_END_OF_FILE = b"\x04"


class _Streams:
    """A process's standard streams. `actions` gives a child its ends, and `cleanup` closes envd's copies of them."""

    def __init__(self) -> None:
        self.output = OutputBuffer()
        self.stdin: PipeWriter | None = None
        self.is_terminal = False
        self.actions: list[FileAction] = []

    def open_pipes(self, stdin: bool, cleanup: ExitStack) -> None:
        if stdin:
            theirs, ours = os.pipe()
            self.stdin = PipeWriter(ours)
        else:
            theirs = os.open("/dev/null", os.O_RDONLY)
        cleanup.callback(os.close, theirs)
        self.actions.append((os.POSIX_SPAWN_DUP2, theirs, 0))
        for number, stream in ((1, "stdout"), (2, "stderr")):
            ours, theirs = os.pipe()
            cleanup.callback(os.close, theirs)
            self.output.record(stream, ours)
            self.actions.append((os.POSIX_SPAWN_DUP2, theirs, number))

    def open_terminal(self, cols: int, rows: int, cleanup: ExitStack) -> None:
        ours, theirs = os.openpty()
        cleanup.callback(os.close, theirs)
        self.output.record("pty", ours)
        self.stdin, self.is_terminal = PipeWriter(os.dup(ours)), True
        self.resize(cols, rows)
        # Opening it by name, as the leader of a new session, makes it the child's controlling terminal.
        self.actions.append((os.POSIX_SPAWN_OPEN, 0, terminals.name_of(ours), os.O_RDWR, 0))
        self.actions += [(os.POSIX_SPAWN_DUP2, 0, 1), (os.POSIX_SPAWN_DUP2, 0, 2)]

    def resize(self, cols: int, rows: int) -> None:
        if not (self.stdin and self.is_terminal):
            raise Refused("ENOTTY", "the process has no terminal")
        if not (0 <= cols < 1 << 16 and 0 <= rows < 1 << 16):
            raise Refused("EINVAL", f"a terminal cannot be {cols} by {rows}")
        fcntl.ioctl(self.stdin.descriptor, termios.TIOCSWINSZ, struct.pack("HHHH", rows, cols, 0, 0))

    def close(self) -> None:
        self.output.finish()
        if self.stdin:
            self.stdin.close()


class _BackgroundProcess:
    def __init__(self, child: Child, streams: _Streams, description: Fields) -> None:
        self.child = child
        self.streams = streams
        self.description = description
        self.finished = False
        self.keep_until = 0.0
        _finished.pop(child.pid, None)
        _running[child.pid] = self
        child.exited.waiters.append(self._on_exit)

    def _on_exit(self) -> None:
        self.streams.close()
        self.finished = True
        _finished[self.child.pid] = _running.pop(self.child.pid)
        self.keep_until = (now := time.monotonic()) + _UNCOLLECTED_FOR
        for pid, old in list(_finished.items())[:-_REMEMBERED]:
            if old.keep_until < now and not old.streams.output.attached_readers:
                del _finished[pid]
        self.streams.output.changed.fire()


_running: dict[int, _BackgroundProcess] = {}
_finished: dict[int, _BackgroundProcess] = {}


@operation("start")
def start(
    argv: list[str],
    cwd: str | None = None,
    env: dict[str, str] | None = None,
    user: str | int | None = None,
    stdin: bool = False,
    pty: list[int] | None = None,
    timeout: float | None = None,
    tag: str | None = None,
) -> Fields:
    account, streams = defaults.account(user), _Streams()
    try:
        with account, ExitStack() as cleanup:
            if pty:
                cols, rows = pty
                streams.open_terminal(cols, rows, cleanup)
            else:
                streams.open_pipes(stdin, cleanup)
            child = Child(argv, cwd, env, account, streams.actions, timeout)
    except BaseException:
        streams.close()
        raise
    _BackgroundProcess(child, streams, {"pid": child.pid, "argv": argv, "cwd": child.cwd, "env": env or {}, "tag": tag})
    return {"pid": child.pid}


@operation("output")
def output(pid: int, offset: int | None = None) -> Waiting[AckedReply]:
    """Wait for output past `offset`. The exit code comes with the last of it."""
    process = _find(pid)
    buffer = process.streams.output
    if offset is None:
        offset = buffer.delivered
    if not 0 <= offset <= buffer.end:
        raise Refused("EINVAL", f"process {pid} has written {buffer.end} bytes, so there is no offset {offset}")
    buffer.mark_delivered(offset)
    while offset == buffer.end and not process.finished:
        yield buffer.changed
    chunks, offset = buffer.read(offset)
    reply: Fields = {"chunks": chunks, "offset": offset, "exit_code": None, "signal": None}
    if process.finished and offset == buffer.end:
        reply.update(exit_code=process.child.exit_code, signal=process.child.signal)
        process.keep_until = 0.0
    return AckedReply(reply, partial(buffer.mark_delivered, offset))


@operation("keep_output")
def keep_output(pid: int) -> Waiting[None]:
    """Never answers. While it waits, no unread output is dropped."""
    return _find(pid).streams.output.attach()


@operation("input")
def feed(pid: int, data: bytes = b"", close: bool = False) -> Waiting[None]:
    streams = _find_running(pid).streams
    if not streams.stdin:
        raise Refused("EPIPE", f"process {pid} was started without input")
    if close and streams.is_terminal:
        data, close = data + _END_OF_FILE, False
    if streams.is_terminal:
        data = terminals.typed(streams.stdin.descriptor, data)
    return streams.stdin.write(data, close)


@operation("discard_input")
def discard_input(pid: int) -> None:
    """All that a terminal's programs have yet to read. A full terminal would not take Ctrl-C."""
    streams = _find_running(pid).streams
    if streams.stdin and streams.is_terminal:
        streams.stdin.discard()
        terminals.discard_input(streams.stdin.descriptor)


@operation("signal")
def send_signal(pid: int, number: int) -> None:
    """Signal the whole group, since the process itself is often only a shell."""
    os.killpg(_find_running(pid).child.pid, number)


@operation("resize")
def resize(pid: int, cols: int, rows: int) -> None:
    _find_running(pid).streams.resize(cols, rows)
    terminals.announce_size(pid)


@operation("process")
def describe(pid: int) -> Fields:
    return _find(pid).description


@operation("processes")
def processes() -> list[Fields]:
    return [process.description for process in _running.values()]


def _find(pid: int) -> _BackgroundProcess:
    return _finished.get(pid) or _find_running(pid)


def _find_running(pid: int) -> _BackgroundProcess:
    if pid not in _running:
        raise Refused("ESRCH", f"there is no running process {pid}")
    return _running[pid]
