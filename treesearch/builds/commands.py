"""A command of a build, whose output goes to the build's log: that of a RUN, or the one that the template starts."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from storage.concurrency import alongside
from treesearch import shells
from treesearch.builds.plan import Log
from treesearch.errors import BuildFailed, Forbidden, InvalidRequest, NotFound
from treesearch.guest.client import GuestClient

MAX_LOG = 16 << 20
"""Bytes of one command's output that are passed on."""
_LONGEST_LINE = 8192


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

    @property
    def status(self) -> int | None:
        """Of one that was `started`, once it has exited."""
        return self._following.result() if self._following and self._following.done() else None

    @asynccontextmanager
    async def started(self, command: str | list[str]) -> AsyncIterator[None]:
        """Its output is logged until the block ends, and it runs on."""
        try:
            await self._start(command, tag="start")
        except (NotFound, Forbidden, InvalidRequest) as error:
            raise BuildFailed(f"the start command or entrypoint cannot run: {error}") from error
        async with alongside(self._follow()) as self._following:
            yield

    async def run(self, command: str | list[str], timeout: float, hint: str, **options: Any) -> None:
        """To its end. `hint` goes with a failure that suggests nothing better."""
        await self._start(command, **options)
        try:
            async with asyncio.timeout(timeout):
                status = await self._follow()
        except TimeoutError:
            await self._guest.check_stalls(timeout)
            raise BuildFailed(f"it was still running after {timeout:g} s; raise `timeout`{self.tail}") from None
        if status:
            if "No space left on device" in self.tail:
                hint = "\nThe guest's disk may be full; raise `disk_mib`."
            elif status == 137:
                hint = "\nThe guest may have run out of memory; raise `memory_mib`."
            raise BuildFailed(f"it exited with status {status}{self.tail}{hint}")

    async def _start(self, command: str | list[str], **options: Any) -> None:
        argv = shells.command_line(shells.SH[0], command, False) if isinstance(command, str) else command
        self.process = await self._guest.processes.start(argv, **options)

    async def _follow(self) -> int:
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
