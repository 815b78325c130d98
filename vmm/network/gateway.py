"""The host's side of all its guests' networks."""

import os
import secrets
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

from storage.concurrency import in_thread
from vmm.confinement import netns
from vmm.machine import MachineError
from vmm.network import dns_proxy, rules
from vmm.network.guest_network import GuestNetwork
from vmm.network.links import DirectLinks, Links
from vmm.network.policy import Policy
from vmm.network.router import Outages, open_router

_MOST_POLICIES, _MOST_ADDRESSES = 256, 1024


class Gateway:
    def __init__(self, upstream: dns_proxy.Upstream, links: Links, outages: Outages) -> None:
        self.upstream, self.links, self.outages = upstream, links, outages
        self.latest: Policy | None = None
        self._learned: dict[Policy | None, tuple[str, ...]] = {}

    def new_network(self) -> GuestNetwork:
        return GuestNetwork(self)

    def learned(self, policy: Policy | None) -> tuple[str, ...]:
        """What its allowed names have resolved to, in any guest: a fork may use what its parent looked up."""
        return self._learned.get(policy, ())

    def learn(self, policy: Policy, addresses: list[str]) -> None:
        known = self._learned.pop(policy, ())
        if not set(addresses) <= set(known):
            known = (*(each for each in known if each not in addresses), *addresses)[-_MOST_ADDRESSES:]
        self._learned[policy] = known
        if len(self._learned) > _MOST_POLICIES:
            del self._learned[next(iter(self._learned))]


@asynccontextmanager
async def open_gateway(resolvers: str | None) -> AsyncIterator[Gateway]:
    """Raises MachineError, with the cause and its fix, on a host that cannot give guests a network."""
    async with AsyncExitStack() as stack:
        try:
            upstream = await in_thread(dns_proxy.upstream, resolvers)
            if os.geteuid():
                router = await stack.enter_async_context(open_router())
                gateway = Gateway(upstream, router.links, router.outages)
            else:
                gateway = Gateway(upstream, DirectLinks(), Outages())
            trial = gateway.new_network()
            try:
                await trial.build()
            finally:
                await trial.close()
            if not os.geteuid():
                await stack.enter_async_context(_host_forwarding(gateway.links))
        except MachineError as error:
            raise MachineError(f"networking cannot start: {error}") from error
        yield gateway


@asynccontextmanager
async def _host_forwarding(links: Links) -> AsyncIterator[None]:
    # Turning it on would make the host a router, and would outlast this server.
    if Path("/proc/sys/net/ipv4/ip_forward").read_text().strip() == "0":
        raise MachineError("the host does not forward packets; run `sysctl -w net.ipv4.ip_forward=1`")
    with open(netns.current(), "rb") as host:
        try:
            await in_thread(links.load, host.fileno(), rules.for_host(f"treesearch_{secrets.token_hex(4)}"))
            yield
        finally:
            await in_thread(links.forget, host.fileno())
