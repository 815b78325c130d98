"""Interpreters that stay, and take one input after another.

The host says how to drive one. It reads commands on descriptor 0 and the input's text from the file on 5, writes its
output to 1 and 6, and ends each input with the line `TOKEN STATUS` on 7.
"""

import fcntl
import os
import signal
import time
from contextlib import suppress

from envd.guest import defaults, loop
from envd.guest.children import CannotExecute, Child
from envd.guest.commands import HeadAndTail, failed_start, observation
from envd.guest.operations import Fields, Waiting, operation
from envd.guest.pipes import PipeReader
from envd.protocol import Refused

_MAX_SESSIONS = 64
_INTERRUPT_GRACE = 5
"""Seconds that an interrupted session has to answer before it is killed."""
_INTERRUPTED = 128 + signal.SIGINT

_sessions: dict[str, "_Session"] = {}


class _Session:
    def __init__(self, name: str, argv: list[str], limit: int, cwd: str | None, user: str | None) -> None:
        self._name, self._limit = name, limit
        self._streams = [HeadAndTail(limit), HeadAndTail(limit)]
        self._token = self._recover = self._partial_line = b""
        self._status, self._timed_out = 0, False
        self.busy, self.idle = False, loop.Waiter()
        account = defaults.account(user)
        with account:
            unread = os.open("/dev/null", os.O_WRONLY)  # First, so that nothing leaks if it is missing.
            self._script = os.memfd_create("input")
            (commands, self._commands), stdout, stderr, statuses = (os.pipe() for _ in range(4))
            os.set_blocking(self._commands, False)
            self._pipes = [
                PipeReader(stdout[0], lambda data: self._streams[0].add(data)),
                PipeReader(stderr[0], lambda data: self._streams[1].add(data)),
                PipeReader(statuses[0], self._on_status),
            ]
            ends = {0: commands, 1: stdout[1], 2: unread, 5: os.dup(self._script), 6: stderr[1], 7: statuses[1]}
            # Out of the way, or placing one could overwrite another.
            moved = {number: fcntl.fcntl(end, fcntl.F_DUPFD_CLOEXEC, 10) for number, end in ends.items()}
            try:
                streams = [(os.POSIX_SPAWN_DUP2, end, number) for number, end in moved.items()]
                self.child = Child(argv, cwd, None, account, streams, None)
            except BaseException:
                self._close()
                raise
            finally:
                for end in (*ends.values(), *moved.values()):
                    os.close(end)
        self.child.exited.waiters.append(self._on_exit)

    def begin(self, script: bytes, token: str, begin: str, recover: str, timeout: float) -> None:
        os.ftruncate(self._script, 0)
        os.pwrite(self._script, script, 0)
        self._token, self._recover, self._timed_out, self.busy = token.encode(), recover.encode(), False, True
        self._send(begin.encode())
        loop.schedule(self._time_out, timeout)

    def collect(self, started: float) -> Fields:
        """All that it wrote since the last input, which includes what its background jobs did in between."""
        for pipe in self._pipes:
            pipe.drain()
        if self.child.exit_code is not None:
            self.note("ended; the next input starts a new one")
        (stdout, stderr), self._streams = self._streams, [HeadAndTail(self._limit), HeadAndTail(self._limit)]
        return observation(stdout, stderr, self._status, self._timed_out, started)

    def note(self, text: str) -> None:
        self._streams[1].add(f"[{self._name} {text}]\n".encode())

    def _send(self, line: bytes) -> None:
        with suppress(OSError):  # If it has stopped reading, its exit or the timeout ends the input.
            os.write(self._commands, line)

    def _on_status(self, data: bytes) -> None:
        *lines, self._partial_line = (self._partial_line[-100:] + data).split(b"\n")
        for token, _, status in (line.partition(b" ") for line in lines):
            if self.busy and token == self._token and status.isdigit():
                self._finish(_INTERRUPTED if self._timed_out else int(status[:3]) & 255)

    def _time_out(self) -> None:
        self._pipes[-1].drain()  # On a starved guest, the status and the deadline can be noticed together.
        if self.busy:
            os.killpg(self.child.pid, signal.SIGKILL if self._timed_out else signal.SIGINT)
            self._timed_out = True
            self._send(self._recover)
            loop.schedule(self._time_out, _INTERRUPT_GRACE)

    def _on_exit(self) -> None:
        self._close()
        self._finish(self.child.exit_code or 0)

    def _finish(self, status: int) -> None:
        loop.unschedule(self._time_out)
        self._status, self.busy = status, False
        self.idle.fire()

    def _close(self) -> None:
        self.busy = False
        os.close(self._script)
        os.close(self._commands)
        for pipe in self._pipes:
            pipe.finish()


def pid_of(name: str | None) -> int | None:
    """None unless that session is running."""
    current = _sessions.get(name or "")
    return current.child.pid if current and current.child.exit_code is None else None


@operation("session")
def session(
    name: str,
    argv: list[str],
    script: bytes,
    token: str,
    begin: str,
    recover: str,
    timeout: float,
    limit: int,
    cwd: str | None = None,
    user: str | None = None,
) -> Waiting[Fields]:
    """Send the command `begin`, starting `argv` if need be. After `timeout`, interrupt it and send `recover`."""
    started, current = time.monotonic(), _sessions.get(name)
    restarted = current is not None and current.child.exit_code is not None
    if current is None or restarted:
        if sum(other.child.exit_code is None for other in _sessions.values()) >= _MAX_SESSIONS:
            raise Refused("EMFILE", f"a guest holds at most {_MAX_SESSIONS} sessions; end one, or reuse its name")
        try:
            current = _sessions[name] = _Session(name, argv, limit, cwd, user)
        except CannotExecute as error:
            return failed_start(error, limit, started)
    if current.busy:
        raise Refused("EBUSY", f"{name} is busy with an earlier input; wait for it, or use another name")
    if restarted:
        current.note("restarted; its earlier state is gone")
    current.begin(script, token, begin, recover, timeout)
    yield current.idle
    return current.collect(started) | {"restarted": restarted}
