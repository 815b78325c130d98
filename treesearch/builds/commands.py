"""The commands of a build: RUN with its live log, and the start command with its readiness probe."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from typing import Any

from treesearch.builds.entrypoint import EntrypointWatch
from treesearch.builds.plan import Log
from treesearch.context import Guest
from treesearch.errors import BuildFailed, Forbidden, InvalidRequest, NotFound
from treesearch.guest.replies import Output, Started, checked
from treesearch.models.actions import Run

MAX_LOG = 16 << 20
"""Bytes of one command's output that are passed on."""
_LONGEST_LINE = 8192
_PROBE_PAUSE = 0.25


class BuildProcess:
    def __init__(self, guest: Guest, log: Log) -> None:
        self._guest, self._log = guest, log
        self._last: deque[str] = deque(maxlen=20)
        self._partial, self._logged = b"", 0
        self._following: asyncio.Task[int] | None = None

    @property
    def ending(self) -> str:
        """Its last lines, for an error's message."""
        return "".join(f"\n  {line[:500]}" for line in self._last)

    async def start(self, command: str | list[str], **options: Any) -> None:
        argv = ["/bin/sh", "-c", command] if isinstance(command, str) else command
        self.pid = checked(Started, await self._guest.call("start", argv=argv, **options)).pid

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
        self._following = asyncio.create_task(self.follow())
        try:
            yield
        finally:
            self._following.cancel()
            await asyncio.gather(self._following, return_exceptions=True)

    async def follow(self) -> int:
        """Log its output until it exits."""
        offset = 0
        while True:
            reply = checked(Output, await self._guest.call("output", None, pid=self.pid, offset=offset))
            *lines, self._partial = (self._partial + b"".join(data for _, data in reply.chunks)).split(b"\n")
            if self._partial and (reply.exit_code is not None or len(self._partial) > _LONGEST_LINE):
                lines, self._partial = [*lines, self._partial], b""
            for line in lines:
                self._add(line)
            if reply.exit_code is not None:
                return reply.exit_code
            offset = reply.offset

    def _add(self, line: bytes) -> None:
        # Of a progress bar that redraws itself, keep the last state.
        self._last.append(text := line.rstrip(b"\r").rpartition(b"\r")[2].decode(errors="replace"))
        if self._logged <= MAX_LOG:
            self._logged += len(line) + 64
            self._log(text if self._logged <= MAX_LOG else f"[output past {MAX_LOG >> 20} MiB is not shown]")


async def run(guest: Guest, command: str | list[str], timeout: float, hint: str, log: Log, **options: Any) -> None:
    process = BuildProcess(guest, log)
    await process.start(command, **options)
    try:
        async with asyncio.timeout(timeout):
            status = await process.follow()
    except TimeoutError:
        raise BuildFailed(f"it was still running after {timeout:g} s; raise `timeout`{process.ending}") from None
    if status:
        if "No space left on device" in process.ending:
            hint = "\nThe guest's disk may be full; raise `disk_mib`."
        elif status == 137:
            hint = "\nThe guest may have run out of memory; raise `memory_mib`."
        raise BuildFailed(f"it exited with status {status}{process.ending}{hint}")


async def warm(guest: Guest, start: str | list[str] | None, ready: str | None, patience: float, log: Log) -> None:
    """The start command may stay in the foreground, or exit with 0 and leave a daemon."""
    process = BuildProcess(guest, log)
    async with process.started(start) if start else nullcontext():
        await _probe(guest, process, "start command", ready, patience)


async def start_entrypoint(
    guest: Guest, entrypoint: list[str], command: list[str], ready: str | None, patience: float, log: Log
) -> None:
    """Start the entrypoint, and wait for its set-up to end. One that outlasts our patience is left at it."""
    process, give_up = BuildProcess(guest, log), time.monotonic() + patience
    async with process.started(entrypoint + command):
        watch, outcome = EntrypointWatch(guest, process.pid, command), None
        while not outcome:
            outcome = await watch.outcome()
            await asyncio.sleep(_PROBE_PAUSE)
            if process.status is not None:
                outcome = f"It has exited with status {process.status}"
            elif not outcome and time.monotonic() > give_up:
                outcome = f"The entrypoint is still busy after {patience:g} s; raise `ready_timeout` to wait longer"
        log(outcome)
        await _probe(guest, process, "entrypoint" if entrypoint else "command", ready, patience)


async def _probe(guest: Guest, process: BuildProcess, what: str, ready: str | None, patience: float) -> None:
    give_up = time.monotonic() + patience
    while True:
        seen = await guest.run(Run(run=ready or ["true"], timeout=max(give_up - time.monotonic(), 1)))
        if process.status:
            raise BuildFailed(f"the {what} exited with status {process.status}{process.ending}")
        if not (ready and seen.exit_code):
            return
        if time.monotonic() > give_up:
            said = (seen.stdout + seen.stderr).strip()[-1000:]
            raise BuildFailed(
                f"the readiness probe still failed after {patience:g} s, with status {seen.exit_code}; "
                f"repair it or raise `ready_timeout`\n  {said}{process.ending}".rstrip()
            )
        await asyncio.sleep(_PROBE_PAUSE)
