"""Running a command to its end."""

import os
import time
from collections.abc import Callable

from envd.guest import defaults
from envd.guest.children import CannotExecute, Child
from envd.guest.operations import Fields, Waiting, operation
from envd.guest.pipes import PipeReader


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
    started = time.monotonic()
    stdout, stderr = HeadAndTail(limit), HeadAndTail(limit)
    try:
        child, pipes = spawn(stdout.add, stderr.add, argv, timeout, cwd, env, user, stdin)
    except CannotExecute as error:
        return failed_start(error, limit, started)
    try:
        yield child.exited
    finally:
        for pipe in pipes:
            pipe.finish()
    return observation(stdout, stderr, child.exit_code, child.timed_out, started)


def spawn(
    stdout: Callable[[bytes], None],
    stderr: Callable[[bytes], None],
    argv: list[str],
    timeout: float | None,
    cwd: str | None = None,
    env: dict[str, str] | None = None,
    user: str | int | None = None,
    stdin: bytes | None = None,
) -> tuple[Child, list[PipeReader]]:
    account = defaults.account(user)
    pipes, child_ends = [], []
    try:
        with account:  # The pipes are made as the user, who could not otherwise open /dev/stdout.
            child_ends.append(_file_holding(stdin) if stdin else os.open("/dev/null", os.O_RDONLY))
            for sink in (stdout, stderr):
                ours, theirs = os.pipe()
                child_ends.append(theirs)
                pipes.append(PipeReader(ours, sink))
            streams = [(os.POSIX_SPAWN_DUP2, end, number) for number, end in enumerate(child_ends)]
            return Child(argv, cwd, env, account, streams, timeout), pipes
    finally:
        for end in child_ends:
            os.close(end)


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


def failed_start(error: CannotExecute, limit: int, started: float) -> Fields:
    """What a shell would report of that program."""
    stderr = HeadAndTail(limit)
    stderr.add(os.fsencode(f"{error}\n"))
    return observation(HeadAndTail(limit), stderr, 127 if error.code == "ENOENT" else 126, False, started)
