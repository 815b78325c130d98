"""Telling the client that a call is still at work, so that it neither gives up nor leaves its user guessing."""

import asyncio
import time
from typing import Any, Self

from mcp.server.mcpserver import Context

_SECONDS = 1


class CallProgress:
    """Its measure is the seconds that have passed, since that always grows, as the protocol requires."""

    def __init__(self, context: Context[Any, Any]) -> None:
        self._context, self._began, self._message = context, time.monotonic(), "Waiting for the sandbox"

    def __enter__(self) -> Self:
        self._repeating = asyncio.create_task(self._repeat())
        return self

    def __exit__(self, *_: object) -> None:
        self._repeating.cancel()

    def note(self, message: str) -> None:
        """For the next report."""
        self._message = message

    async def report(self) -> None:
        await self._context.report_progress(time.monotonic() - self._began, message=self._message)

    async def _repeat(self) -> None:
        while True:
            await asyncio.sleep(_SECONDS)
            await self.report()
