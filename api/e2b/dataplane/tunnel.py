"""A connection to a socket inside a sandbox."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

from api.e2b.dataplane.session import SandboxSession
from treesearch.errors import InvalidRequest, TreesearchError

_CHUNK = 1 << 18


class PortFailed(TreesearchError):
    """The sandbox runs, but the program in it does not answer as it should."""

    code, type = 502, "port_failed"


@dataclass(frozen=True)
class Tunnel:
    session: SandboxSession
    name: str

    async def send(self, data: bytes) -> None:
        """Waits while the program is behind. If it has closed its end, `receive` tells that after its last words."""
        with suppress(InvalidRequest):
            for offset in range(0, len(data), _CHUNK):
                await self.session.guest.call("send", None, name=self.name, data=data[offset : offset + _CHUNK])

    async def receive(self) -> bytes:
        """Empty at the end."""
        try:
            return await self.session.ask(bytes, "receive", None, name=self.name)
        except InvalidRequest as error:
            raise PortFailed(f"the connection in the sandbox broke: {error}") from error


@asynccontextmanager
async def connect(session: SandboxSession, to: int | str) -> AsyncIterator[Tunnel]:
    try:
        name = await session.ask(str, "connect", to=to)
    except InvalidRequest as error:
        raise PortFailed(f"The sandbox is running, but the port is not open: {to}: {error}") from error
    async with session.holding(name):
        yield Tunnel(session, name)
