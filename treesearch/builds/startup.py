"""What a template has running, and the wait until it is ready."""

import asyncio
import shlex
import time
from contextlib import nullcontext
from dataclasses import dataclass

from treesearch.builds.commands import LoggedProcess
from treesearch.builds.entrypoint import POLL_SECONDS, EntrypointWatch
from treesearch.builds.plan import Log
from treesearch.errors import BuildFailed
from treesearch.guest.client import GuestClient
from treesearch.models.actions import Run
from treesearch.models.templates import ImageSettings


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
                log(await EntrypointWatch(guest, logged, self.command).wait(ready_timeout))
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
                said = (seen.stdout + seen.stderr).strip()[-1000:]
                raise BuildFailed(
                    f"the readiness probe still failed after {ready_timeout:g} s, with status {seen.exit_code}; "
                    f"fix it or raise `ready_timeout`\n  {said}{logged.tail}".rstrip()
                )
            await asyncio.sleep(POLL_SECONDS)

    def _argv(self, config: ImageSettings) -> list[str]:
        if self.command or (self.ready and not self.start):
            return config.entrypoint + (self.command or config.cmd)
        return []
