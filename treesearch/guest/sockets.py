"""Connections to and from the programs in a guest. They go through envd, so they need no network."""

from dataclasses import dataclass

from treesearch.guest.rpc import Held, Rpc

_CHUNK = 1 << 18


class GuestSocket(Held):
    """Use it within `async with`, whose end closes it."""

    async def send(self, data: bytes) -> None:
        """Waits while the program is behind."""
        for at in range(0, len(data), _CHUNK):
            await self._rpc.tell("send", None, name=self.name, data=data[at : at + _CHUNK])

    async def receive(self) -> bytes:
        """Empty at the end."""
        return await self._rpc.ask(bytes, "receive", None, name=self.name)

    async def shutdown(self) -> None:
        """Say that no more will be sent. The program can still answer."""
        await self._rpc.tell("shutdown", name=self.name)


@dataclass(frozen=True)
class GuestSockets:
    _rpc: Rpc

    async def connect(self, to: int | str, deadline: float | None = 60) -> GuestSocket:
        """To a TCP port on loopback, or to an abstract Unix socket."""
        return GuestSocket(self._rpc, await self._rpc.ask(str, "connect", deadline, to=to))

    async def listening(self, ports: list[int], known: list[int] | None = None) -> list[int]:
        """Those of `ports` that a program listens on. With `known`, wait until they are not those."""
        found = await self._rpc.ask(list[int], "listening", 60 if known is None else None, ports=ports, known=known)
        return sorted(set(found) & set(ports))

    async def listen(self, ports: list[int], refuse: list[int]) -> None:
        """Take `ports` from any program, for `accept`. Those in `refuse` are left with no listener."""
        await self._rpc.tell("listen", ports=ports, refuse=refuse)

    async def accept(self) -> tuple[int, GuestSocket]:
        """The next connection, and the port that it was made to."""
        port, name = await self._rpc.ask(tuple[int, str], "accept", None)
        return port, GuestSocket(self._rpc, name)
