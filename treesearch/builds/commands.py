"""The commands of a build: RUN with its live log, and the start command with its readiness probe."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from typing import Any

from storage.concurrency import alongside
from treesearch.builds.entrypoint import EntrypointWatch
from treesearch.builds.plan import Log
from treesearch.errors import BuildFailed, Forbidden, InvalidRequest, NotFound
from treesearch.guest.client import GuestClient
from treesearch.models.actions import Run

MAX_LOG = 16 << 20
"""Bytes of one command's output that are passed on."""
_LONGEST_LINE = 8192
_PROBE_PAUSE = 0.25


class LoggedProcess:
    def __init__(self, guest: GuestClient, log: Log) -> None:
        self._guest, self._log = guest, log
        self._last: deque[str] = deque(maxlen=20)
        self._partial, self._logged = b"", 0
        self._following: asyncio.Task[int] | None = None

    @property
    def tail(self) -> str:
        """Its last lines, for an error's message."""
        return "".join(f"\n  {line[:500]}" for line in self._last)

    async def start(self, command: str | list[str], **options: Any) -> None:
        argv = ["/bin/sh", "-c", command] if isinstance(command, str) else command
        self.process = await self._guest.processes.start(argv, **options)

    @property
    def status(self) -> int | None:
        """Of one that was `started`, once it has exited."""
        return self._following.result() if self._following and self._following.done() else None

    @asynccontextmanager
    async def started(self, command: str | list[str]) -> AsyncIterator[None]:
        """Its output is logged until the block ends, and it runs on."""
        try:
            await self.start(command, tag="start")
        except (NotFound, Forbidden, InvalidRequest) as error:
            raise BuildFailed(f"the start command or entrypoint cannot run: {error}") from error
        async with alongside(self.follow()) as self._following:
            yield

    async def follow(self) -> int:
        """Log its output until it exits."""
        async with self.process.follow() as outputs:
            async for output in outputs:
                *lines, self._partial = (self._partial + output.data).split(b"\n")
                if self._partial and (output.exit_code is not None or len(self._partial) > _LONGEST_LINE):
                    lines, self._partial = [*lines, self._partial], b""
                for line in lines:
                    self._add(line)
        return output.exit_code or 0

    def _add(self, line: bytes) -> None:
        # Of a progress bar that redraws itself, keep the last state.
        self._last.append(text := line.rstrip(b"\r").rpartition(b"\r")[2].decode(errors="replace"))
        if self._logged <= MAX_LOG:
            self._logged += len(line) + 64
            self._log(text if self._logged <= MAX_LOG else f"[output past {MAX_LOG >> 20} MiB is not shown]")


async def run(
    guest: GuestClient, command: str | list[str], timeout: float, hint: str, log: Log, **options: Any
) -> None:
    logged = LoggedProcess(guest, log)
    await logged.start(command, **options)
    try:
        async with asyncio.timeout(timeout):
            status = await logged.follow()
    except TimeoutError:
        raise BuildFailed(f"it was still running after {timeout:g} s; raise `timeout`{logged.tail}") from None
    if status:
        if "No space left on device" in logged.tail:
            hint = "\nThe guest's disk may be full; raise `disk_mib`."
        elif status == 137:
            hint = "\nThe guest may have run out of memory; raise `memory_mib`."
        raise BuildFailed(f"it exited with status {status}{logged.tail}{hint}")


async def start_command(
    guest: GuestClient, start: str | list[str] | None, ready: str | None, ready_timeout: float, log: Log
) -> None:
    """The start command may stay in the foreground, or exit with 0 and leave a daemon."""
    logged = LoggedProcess(guest, log)
    async with logged.started(start) if start else nullcontext():
        await _probe(guest, logged, "start command", ready, ready_timeout)


async def start_entrypoint(
    guest: GuestClient, entrypoint: list[str], command: list[str], ready: str | None, ready_timeout: float, log: Log
) -> None:
    """Start the entrypoint, and wait for its set-up to end. One that outlasts `ready_timeout` is left at it."""
    logged, deadline = LoggedProcess(guest, log), time.monotonic() + ready_timeout
    async with logged.started(entrypoint + command):
        watch, outcome = EntrypointWatch(guest, logged.process.pid, command), None
        while not outcome:
            outcome = await watch.outcome()
            await asyncio.sleep(_PROBE_PAUSE)
            if logged.status is not None:
                outcome = f"It has exited with status {logged.status}"
            elif not outcome and time.monotonic() > deadline:
                outcome = (
                    f"The entrypoint is still busy after {ready_timeout:g} s; raise `ready_timeout` to wait longer"
                )
        log(outcome)
        await _probe(guest, logged, "entrypoint" if entrypoint else "command", ready, ready_timeout)


async def _probe(guest: GuestClient, logged: LoggedProcess, what: str, ready: str | None, ready_timeout: float) -> None:
    deadline = time.monotonic() + ready_timeout
    while True:
        seen = await guest.run(Run(run=ready or ["true"], timeout=max(deadline - time.monotonic(), 1)))
        if logged.status:
            raise BuildFailed(f"the {what} exited with status {logged.status}{logged.tail}")
        if not (ready and seen.exit_code):
            return
        if time.monotonic() > deadline:
            said = (seen.stdout + seen.stderr).strip()[-1000:]
            raise BuildFailed(
                f"the readiness probe still failed after {ready_timeout:g} s, with status {seen.exit_code}; "
                f"fix it or raise `ready_timeout`\n  {said}{logged.tail}".rstrip()
            )
        await asyncio.sleep(_PROBE_PAUSE)
