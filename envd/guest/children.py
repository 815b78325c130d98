"""Starts programs, times them out and reaps them, along with every orphan in the guest."""

import errno
import os
import signal
from contextlib import suppress
from typing import Any

from envd.guest import defaults, libc, loop
from envd.guest.accounts import Account
from envd.protocol import Refused

FileAction = tuple[Any, ...]

_running: dict[int, "Child"] = {}


class CannotExecute(Refused):
    """The fault is the program's, not the request's: it is missing or not executable."""


class Child:
    """A program in a session and process group of its own. Make it within `with user:`."""

    def __init__(
        self,
        argv: list[str],
        cwd: str | None,
        env: dict[str, str] | None,
        user: Account,
        streams: list[FileAction],
        timeout: float | None,
    ) -> None:
        if not isinstance(argv, list) or not argv:
            raise Refused("EINVAL", "argv must be a list that names a program")
        if timeout is not None and not timeout >= 0:
            raise Refused("EINVAL", "timeout must not be negative")
        environment = defaults.environment(user, env)
        self.cwd = _enter_folder(cwd, user)
        try:
            program = _find_program(argv[0], environment["PATH"])
            self.pid = os.posix_spawn(program, argv, environment, file_actions=streams, setsid=True, setsigmask=())
        except OSError as error:
            if error.errno in (errno.EAGAIN, errno.ENOMEM, errno.EMFILE, errno.ENFILE):
                raise
            raise CannotExecute(errno.errorcode[error.errno or errno.EIO], f"{argv[0]}: {error.strerror}") from None
        finally:
            os.chdir("/")
        self.exit_code: int | None = None
        self.signal: int | None = None
        self.timed_out = False
        self.exited = loop.Waiter()
        _running[self.pid] = self
        self.set_timeout(timeout)

    def set_timeout(self, seconds: float | None) -> None:
        """From now. It replaces any earlier one."""
        if seconds is None or self.exit_code is not None:
            loop.unschedule(self._time_out)
        else:
            loop.schedule(self._time_out, seconds)

    def _time_out(self) -> None:
        _reap()  # On a starved guest, the exit and the deadline can be noticed together.
        if self.exit_code is None:
            self.timed_out = True
            os.killpg(self.pid, signal.SIGKILL)

    def _finish(self, status: int) -> None:
        loop.unschedule(self._time_out)
        code = os.waitstatus_to_exitcode(status)
        self.exit_code, self.signal = (code, None) if code >= 0 else (128 - code, -code)
        self.exited.fire()


def start_reaping() -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
    descriptor = libc.signal_descriptor(signal.SIGCHLD)

    def on_signal() -> None:
        os.read(descriptor, 128)
        _reap()

    loop.watch(descriptor, on_signal)


def _reap() -> None:
    with suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if child := _running.pop(ended[0], None):
                child._finish(ended[1])


def _enter_folder(cwd: str | None, user: Account) -> str:
    chosen = defaults.resolve(cwd, user) if cwd else defaults.folder()
    try:
        os.chdir(chosen or user.home)
    except OSError:
        if chosen:
            raise
        return "/"  # Many accounts have no home.
    return chosen or user.home


def _find_program(name: str, search_path: str) -> str:
    """Unlike posix_spawnp, this searches the child's PATH and not envd's."""
    if "/" in name:
        return name
    failure = errno.ENOENT
    for folder in search_path.split(":"):
        candidate = f"{folder or '.'}/{name}"
        if os.access(candidate, os.F_OK) and os.path.isfile(candidate):  # access is the quicker to say no
            if os.access(candidate, os.X_OK):
                return candidate
            failure = errno.EACCES
    raise OSError(failure, "command not found" if failure == errno.ENOENT else os.strerror(failure))
