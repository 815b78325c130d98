"""What a template has running."""

import shlex
from dataclasses import dataclass

from treesearch.builds import commands
from treesearch.builds.plan import Log
from treesearch.guest.client import GuestClient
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
        if self.command:
            await commands.start_entrypoint(guest, config.entrypoint, self.command, self.ready, ready_timeout, log)
        elif line or self.ready:
            await commands.start_command(guest, self._argv(config) or self.start, self.ready, ready_timeout, log)

    def _argv(self, config: ImageSettings) -> list[str]:
        if self.command or (self.ready and not self.start):
            return config.entrypoint + (self.command or config.cmd)
        return []
