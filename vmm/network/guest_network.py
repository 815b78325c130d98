"""One guest's network: a namespace with a tap, a link to the host, rules and a name server."""

import asyncio
import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from storage.concurrency import in_thread
from vmm.machine import MachineError
from vmm.network import rules
from vmm.network.dns_proxy import DnsProxy
from vmm.network.policy import Policy

if TYPE_CHECKING:
    from vmm.network.gateway import Gateway


class GuestNetwork:
    """Built, then given policies, then closed, even if building failed."""

    namespace: int
    tun: int

    def __init__(self, gateway: "Gateway") -> None:
        self._gateway = gateway
        self._policy: Policy | None = None
        self._learned: tuple[str, ...] = ()
        self._closed = False
        self._outages_reported = gateway.outages.count
        self._changing = asyncio.Lock()
        self._dns = DnsProxy(gateway.upstream, self._resolves, self._on_resolved)
        self._resources = ExitStack()

    async def build(self) -> None:
        """It starts with the policy that was last asked for, so that a fork seldom has to change it."""
        self._policy = self._gateway.latest
        self._learned = self._gateway.learned(self._policy)
        self._dns.serve(*await in_thread(self._build))

    async def enforce(self, policy: Policy | None) -> None:
        self._gateway.latest = policy
        async with self._changing:
            await self._update(policy)

    def forget_outages(self) -> None:
        """For a guest that was not running during them."""
        self._outages_reported = self._gateway.outages.count

    @contextmanager
    def relied_on(self) -> Iterator[None]:
        """Fails at its end if the guest has lost its network, meanwhile or, unnoticed, before."""
        outages = self._gateway.outages
        reported, began_without = self._outages_reported, outages.ongoing
        yield
        self._outages_reported = outages.count
        if self._policy and (began_without or outages.count != reported):
            raise MachineError(f"the guest lost its network, by a fault of the server: {outages.cause}; try again")

    async def close(self) -> None:
        await self._dns.close()
        async with self._changing:
            self._closed = True
            await in_thread(self._resources.close)

    async def _update(self, policy: Policy | None) -> None:
        learned = self._gateway.learned(policy)
        if (policy, learned) == (self._policy, self._learned):
            return
        if self._closed:
            raise MachineError("the guest has been closed")

        def apply() -> None:
            self._gateway.links.load(self.namespace, rules.for_guest(self._link, policy, learned))
            self._policy, self._learned = policy, learned

        await in_thread(apply)

    def _resolves(self, name: str) -> bool:
        return bool(self._policy and self._policy.resolves(name))

    async def _on_resolved(self, name: str, addresses: list[str]) -> None:
        async with self._changing:
            if self._policy and self._policy.denied and self._policy.allows_name(name):
                self._gateway.learn(self._policy, addresses)
                await self._update(self._policy)

    def _build(self) -> tuple[socket.socket, socket.socket]:
        self._link, (self.namespace, self.tun, *sockets) = self._gateway.links.add(self._policy, self._learned)
        self._resources.callback(os.close, self.namespace)
        self._resources.callback(os.close, self.tun)
        self._resources.callback(self._gateway.links.forget, self.namespace)
        datagrams, streams = (self._resources.enter_context(socket.socket(fileno=each)) for each in sockets)
        datagrams.setblocking(False)
        streams.setblocking(False)
        return datagrams, streams
