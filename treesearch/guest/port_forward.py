"""Leading ports of one guest's loopback to those of another, through envd, so that neither needs a network."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from treesearch.context import Guest
from treesearch.errors import Forbidden, InvalidRequest
from treesearch.guest.replies import checked, malformed

_MAX_CONNECTIONS = 256
"""Any more wait to be accepted."""
_BROKEN = InvalidRequest, Forbidden
"""What envd says of a connection that was refused or reset. Anything else is a fault."""


@asynccontextmanager
async def forwarding(client: Guest, server: Guest, ports: list[int]) -> AsyncIterator[list[int]]:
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


async def _mirror(client: Guest, server: Guest, ports: list[int], known: list[int] | None) -> list[int]:
    deadline = 60 if known is None else None
    found = set(checked(list[int], await server.call("listening", deadline, ports=ports, known=known))) & set(ports)
    await client.call("listen", ports=list(found), refuse=list(set(ports) - found))
    return sorted(found)


async def _follow(client: Guest, server: Guest, ports: list[int], listening: list[int]) -> None:
    while True:
        listening = await _mirror(client, server, ports, listening)


async def _serve(client: Guest, server: Guest, ports: list[int]) -> None:
    room = asyncio.Semaphore(_MAX_CONNECTIONS)
    async with asyncio.TaskGroup() as group:
        while await room.acquire():
            port, name = checked(tuple[int, str], await client.call("accept", None))
            if port not in ports:
                raise malformed()
            group.create_task(_join(client, name, server, port)).add_done_callback(lambda _: room.release())


async def _join(client: Guest, near: str, server: Guest, port: int) -> None:
    """Each end closes when its `hold` is cancelled."""
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(client.call("hold", None, name=near))]
        with suppress(*_BROKEN):
            far = checked(str, await server.call("connect", None, to=port))
            tasks.append(group.create_task(server.call("hold", None, name=far)))
            pumps = _pump(client, near, server, far), _pump(server, far, client, near)
            await asyncio.wait([group.create_task(each) for each in pumps])
        for task in tasks:
            task.cancel()


async def _pump(source: Guest, reading: str, sink: Guest, writing: str) -> None:
    with suppress(*_BROKEN):
        while data := checked(bytes, await source.call("receive", None, name=reading)):
            await sink.call("send", None, name=writing, data=data)
    with suppress(*_BROKEN):
        await sink.call("shutdown", name=writing)
