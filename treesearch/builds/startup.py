"""What a template has running, and the wait until it is ready."""

import asyncio
import posixpath
import re
import shlex
import time
from contextlib import nullcontext, suppress
from dataclasses import dataclass

from treesearch.builds.commands import LoggedProcess
from treesearch.builds.plan import Log
from treesearch.errors import BuildFailed, InvalidRequest, NotFound
from treesearch.guest.client import GuestClient
from treesearch.models.actions import Run
from treesearch.models.templates import ImageSettings

_POLL_SECONDS = 0.25
_IDLE_SECONDS = 5
_LOOP_SECONDS = 20
_BUSY_TICKS = 5
"""Hundredths of a second on a CPU. An idle server uses fewer in `_IDLE_SECONDS`."""
_SHORT_SLEEP = re.compile(r"(\d{1,2}(\.\d*)?|\.\d+)s?")
_USES_ARGUMENTS = re.compile(rb"\$\{?[@*]")


@dataclass(frozen=True)
class Startup:
    """The options of these names. A build that gives none of them has those of the template that it began with."""

    start: str | None = None
    ready: str | None = None
    command: list[str] | None = None

    def line(self, config: ImageSettings) -> str | None:
        """What is started, as a shell line."""
        return shlex.join(argv) if (argv := self._argv(config)) else self.start

    async def run(self, guest: GuestClient, config: ImageSettings, ready_timeout: float, log: Log) -> None:
        if line := self.line(config):
            log(f"Starting {line}")
        elif self.ready:
            log(f"Waiting for {self.ready}")
        else:
            return
        logged, start = LoggedProcess(guest, log), self._argv(config) or self.start
        # It may stay in the foreground, or exit with 0 and leave a daemon.
        async with logged.started(start) if start else nullcontext():
            what = "start command"
            if self.command:
                what = "entrypoint" if config.entrypoint else "command"
                log(await _EntrypointWatch(guest, logged, self.command).wait(ready_timeout))
            await self._probe(guest, logged, what, ready_timeout)

    async def _probe(self, guest: GuestClient, logged: LoggedProcess, what: str, ready_timeout: float) -> None:
        deadline = time.monotonic() + ready_timeout
        while True:
            seen = await guest.run(Run(run=self.ready or ["true"], timeout=max(deadline - time.monotonic(), 1)))
            if logged.status:
                raise BuildFailed(f"the {what} exited with status {logged.status}{logged.tail}")
            if not (self.ready and seen.exit_code):
                return
            if time.monotonic() > deadline:
                await guest.check_stalls(ready_timeout)
                said = (seen.stdout + seen.stderr).strip()[-1000:]
                raise BuildFailed(
                    f"the readiness probe still failed after {ready_timeout:g} s, with status {seen.exit_code}; "
                    f"fix it or raise `ready_timeout`\n  {said}{logged.tail}".rstrip()
                )
            await asyncio.sleep(_POLL_SECONDS)

    def _argv(self, config: ImageSettings) -> list[str]:
        if self.command or (self.ready and not self.start):
            return config.entrypoint + (self.command or config.cmd)
        return []


@dataclass(frozen=True)
class _ProcStat:
    argv: list[str]
    ticks: int
    awaits_disk: bool

    @property
    def is_pause(self) -> bool:
        return len(self.argv) == 2 and self.argv[0] == "sleep" and bool(_SHORT_SLEEP.fullmatch(self.argv[1]))


class _EntrypointWatch:
    """Tells when an ENTRYPOINT has done its set-up. Nothing announces that, so its processes are watched in /proc."""

    def __init__(self, guest: GuestClient, logged: LoggedProcess, command: list[str]) -> None:
        self._guest, self._logged, self._pid, self._command = guest, logged, logged.process.pid, command
        self._forms = [_plain(command)]
        if len(command) == 3 and command[1] == "-c":
            with suppress(ValueError):  # A shell replaces itself with the only command of its line.
                self._forms.append(_plain(shlex.split(command[2].removeprefix("exec "))))
        self._ticks, self._paused = 0, 0.0
        self._active = self._looked = time.monotonic()

    async def wait(self, ready_timeout: float) -> str:
        """Why the set-up is taken to be over, in words for the log. One that outlasts `ready_timeout` is left at it."""
        deadline = time.monotonic() + ready_timeout
        while True:
            outcome = await self._outcome()
            await asyncio.sleep(_POLL_SECONDS)
            if self._logged.status is not None:
                return f"It has exited with status {self._logged.status}"
            if outcome:
                return outcome
            if time.monotonic() > deadline:
                await self._guest.check_stalls(ready_timeout)
                return f"The entrypoint is still busy after {ready_timeout:g} s; raise `ready_timeout` to wait longer"

    async def _outcome(self) -> str | None:
        processes, now = await self._processes(), time.monotonic()
        if any(each.argv in self._forms for each in processes):
            return "The command is running"
        ticks, pausing = sum(each.ticks for each in processes), any(each.is_pause for each in processes)
        if pausing or any(each.awaits_disk for each in processes) or abs(ticks - self._ticks) >= _BUSY_TICKS:
            self._ticks, self._active = ticks, now
        self._paused += now - self._looked if pausing else 0
        self._looked = now
        if now - self._active > _IDLE_SECONDS:
            return "The entrypoint has gone idle without running the command"
        if self._paused > _LOOP_SECONDS and not await self._uses_arguments():
            return "The entrypoint keeps sleeping, and has no use for the command"
        return None

    async def _uses_arguments(self) -> bool:
        """Whether it is a script that passes its arguments on. The kernel puts a script's path after its shell's."""
        argv = await self._argv(self._pid)
        if argv[-len(self._command) :] != self._command:
            return False
        words = argv[1 : -len(self._command)]
        return any([_USES_ARGUMENTS.search(word.encode() + await self._read(word)) for word in words[:3]])

    async def _processes(self) -> list[_ProcStat]:
        """The guest is new, so whatever has a later pid is the entrypoint's, or a kernel thread, which has no argv."""
        found = []
        for entry in await self._guest.files.list_folder("/proc", "root"):
            if entry.name.isdecimal() and int(entry.name) >= self._pid and (argv := await self._argv(entry.name)):
                fields = (await self._read(f"/proc/{entry.name}/stat")).rpartition(b")")[2].split()
                ticks = sum(int(each) for each in fields[11:15] if each.isdigit())
                found.append(_ProcStat(_plain(argv), ticks, awaits_disk=fields[:1] == [b"D"]))
        return found

    async def _argv(self, pid: int | str) -> list[str]:
        line = (await self._read(f"/proc/{pid}/cmdline")).decode(errors="replace")
        return line.removesuffix("\0").split("\0") if line else []

    async def _read(self, path: str) -> bytes:
        """Its first chunk."""
        with suppress(NotFound, InvalidRequest):
            return await anext(self._guest.files.read(path, "root"))
        return b""


def _plain(argv: list[str]) -> list[str]:
    return [*map(posixpath.basename, argv[:1]), *argv[1:]]
