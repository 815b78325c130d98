"""Running a command to its end."""

import os
import time

from envd.guest import defaults
from envd.guest.children import CannotExecute, Child, GroupLeader
from envd.guest.operations import Fields, Waiting, operation
from envd.guest.pipes import PipeReader
from envd.protocol import Refused

_MAX_LIMIT = 4 << 20


class HeadAndTail:
    """Keeps `limit` bytes of a stream: half from its start and half from its end."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._head = b""
        self._rest = bytearray()
        self.truncated = False

    def add(self, data: bytes) -> None:
        self._rest += data
        if not self.truncated and len(self._rest) > self._limit:
            self.truncated = True
            self._head = bytes(self._rest[: self._limit // 2])
        if self.truncated:
            del self._rest[: len(self._head) + len(self._rest) - self._limit]

    def kept(self) -> bytes:
        return self._head + self._rest


@operation("run")
def run(
    argv: list[str],
    cwd: str | None = None,
    env: dict[str, str] | None = None,
    user: str | int | None = None,
    stdin: bytes | None = b"",
    timeout: float | None = 60,
    limit: int = 1 << 20,
) -> Waiting[Fields]:
    if not isinstance(limit, int) or not 0 <= limit <= _MAX_LIMIT:
        raise Refused("EINVAL", f"limit must be from 0 to {_MAX_LIMIT}")
    started = time.monotonic()
    account = defaults.account(user)
    stdout, stderr = HeadAndTail(limit), HeadAndTail(limit)
    outlets, childs_ends = [], []
    try:
        with account:  # The pipes are made as the user, who could not otherwise open /dev/stdout.
            childs_ends.append(_file_holding(stdin) if stdin else os.open("/dev/null", os.O_RDONLY))
            for capture in (stdout, stderr):
                ours, theirs = os.pipe()
                childs_ends.append(theirs)
                outlets.append(PipeReader(ours, capture.add))
            streams = [(os.POSIX_SPAWN_DUP2, end, number) for number, end in enumerate(childs_ends)]
            child = Child(argv, cwd, env, account, streams, timeout)
    except CannotExecute as error:
        stderr.add(os.fsencode(f"{error}\n"))
        return observation(stdout, stderr, 127 if error.code == "ENOENT" else 126, False, started)
    finally:
        for end in childs_ends:
            os.close(end)
    return (yield from _outcome(child, outlets, stdout, stderr, started))


def adopt(pid: int, limit: int, started: float, timeout: float, streams: list[tuple[int, bytes]]) -> Waiting[Fields]:
    """The rest of a `run` that the shortcut began. A stream is its pipe, or -1 if that has ended, and what it gave."""
    stdout, stderr = HeadAndTail(limit), HeadAndTail(limit)
    outlets = []
    for capture, (pipe, printed) in zip((stdout, stderr), streams, strict=True):
        capture.add(printed)
        if pipe >= 0:
            outlets.append(PipeReader(pipe, capture.add))
    return _outcome(GroupLeader(pid, started + timeout - time.monotonic()), outlets, stdout, stderr, started)


def _outcome(
    child: GroupLeader, outlets: list[PipeReader], stdout: HeadAndTail, stderr: HeadAndTail, started: float
) -> Waiting[Fields]:
    try:
        yield child.exited
    finally:
        for outlet in outlets:
            outlet.finish()
    return observation(stdout, stderr, child.exit_code, child.timed_out, started)


def _file_holding(data: bytes) -> int:
    """Unlike a pipe, a file in memory needs no feeding."""
    descriptor = os.memfd_create("stdin")
    try:
        if os.pwrite(descriptor, data, 0) < len(data):
            raise MemoryError
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor


def observation(stdout: HeadAndTail, stderr: HeadAndTail, code: int | None, timed_out: bool, start: float) -> Fields:
    return {
        "stdout": stdout.kept(),
        "stderr": stderr.kept(),
        "exit_code": code,
        "timed_out": timed_out,
        "truncated": stdout.truncated or stderr.truncated,
        "duration_ms": (time.monotonic() - start) * 1000,
    }
