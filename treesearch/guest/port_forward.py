"""Leading ports of one guest's loopback to those of another, through envd, so that neither needs a network."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from treesearch.errors import Forbidden, InvalidRequest
from treesearch.guest.client import GuestClient
from treesearch.guest.rpc import malformed
from treesearch.guest.sockets import GuestSocket

_MAX_CONNECTIONS = 256
"""Any more wait to be accepted."""
_BROKEN = InvalidRequest, Forbidden
"""What envd says of a connection that was refused or reset. Anything else is a fault."""


@asynccontextmanager
async def forwarding(client: GuestClient, server: GuestClient, ports: list[int]) -> AsyncIterator[list[int]]:
    """Within the block, `client` has a listener on each port exactly while `server` has. A fault ends the block.

    Gives the ports that are open at its start.
    """
    listening = await _mirror(client, server, ports, None)
    try:
        async with asyncio.TaskGroup() as group:
            work = _follow(client, server, ports, listening), _serve(client, server, ports)
            tasks = [group.create_task(each) for each in work]
            yield listening
            for task in tasks:
                task.cancel()
    except ExceptionGroup as errors:
        first: Exception = errors
        while isinstance(first, ExceptionGroup):
            first = first.exceptions[0]
        raise first from first.__cause__


async def _mirror(client: GuestClient, server: GuestClient, ports: list[int], known: list[int] | None) -> list[int]:
    found = await server.sockets.listening(ports, known)
    await client.sockets.listen(found, refuse=list(set(ports) - set(found)))
    return found


async def _follow(client: GuestClient, server: GuestClient, ports: list[int], listening: list[int]) -> None:
    while True:
        listening = await _mirror(client, server, ports, listening)


async def _serve(client: GuestClient, server: GuestClient, ports: list[int]) -> None:
    room = asyncio.Semaphore(_MAX_CONNECTIONS)
    async with asyncio.TaskGroup() as group:
        while await room.acquire():
            port, near = await client.sockets.accept()
            if port not in ports:
                raise malformed()
            group.create_task(_join(near, server, port)).add_done_callback(lambda _: room.release())


async def _join(near: GuestSocket, server: GuestClient, port: int) -> None:
    with suppress(*_BROKEN):
        async with near, await server.sockets.connect(port, deadline=None) as far, asyncio.TaskGroup() as group:
            group.create_task(_pump(near, far))
            group.create_task(_pump(far, near))


async def _pump(source: GuestSocket, sink: GuestSocket) -> None:
    with suppress(*_BROKEN):
        while data := await source.receive():
            await sink.send(data)
    with suppress(*_BROKEN):
        await sink.shutdown()
