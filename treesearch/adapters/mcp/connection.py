"""The way to a treesearch server. It is opened on first use, since an assistant may never need a sandbox."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress

from anyio import to_thread

from treesearch import AsyncClient, Client, Unreachable

Connect = Callable[[], AbstractContextManager[Client]]
"""It may start a server, which then ends with its block."""


class ServerConnection:
    def __init__(self, connect: Connect) -> None:
        self._connect, self._opened = connect, ExitStack()
        self._client: AsyncClient | None = None

    async def client(self) -> AsyncClient:
        """One whose server answers. The last may have been another assistant's, and have ended with it."""
        if self._client:
            with suppress(Unreachable):
                await self._client.server()
                return self._client
            await self.close()
        found = await to_thread.run_sync(lambda: self._opened.enter_context(self._connect()))
        self._client = AsyncClient(found.url, found.api_key)
        return self._client

    async def close(self) -> None:
        client, self._client = self._client, None
        if client:
            await client.close()
        await to_thread.run_sync(self._opened.close)
