"""The host's side of guests' networks: what they all share, and what each has to itself."""

import asyncio
import os
import secrets
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, contextmanager
from pathlib import Path

from storage.concurrency import in_thread
from storage.stalls import GRACE, Span, Stalls
from vmm.confinement import netns
from vmm.machine import MachineError
from vmm.network import dns_proxy, rules
from vmm.network.helper import HelperLinks
from vmm.network.links import DirectLinks
from vmm.network.policy import Policy
from vmm.network.router import Outages, open_router

_MAX_POLICIES, _MAX_ADDRESSES = 256, 1024


class Gateway:
    def __init__(self, upstream: dns_proxy.Upstream, links: DirectLinks | HelperLinks, outages: Outages) -> None:
        self.upstream, self.links, self.outages = upstream, links, outages
        self.latest: Policy | None = None
        self._learned: dict[Policy | None, tuple[str, ...]] = {}

    def new_network(self, veth: bool = False) -> "GuestNetwork":
        """With `veth`, for a guest that takes over a namespace's interface and cannot use a tap."""
        return GuestNetwork(self, veth)

    def learned(self, policy: Policy | None) -> tuple[str, ...]:
        """What its allowed names have resolved to, in any guest: a fork may use what its parent looked up."""
        return self._learned.get(policy, ())

    def learn(self, policy: Policy, addresses: list[str]) -> None:
        known = self._learned.pop(policy, ())
        if not set(addresses) <= set(known):
            known = (*(each for each in known if each not in addresses), *addresses)[-_MAX_ADDRESSES:]
        self._learned[policy] = known
        if len(self._learned) > _MAX_POLICIES:
            del self._learned[next(iter(self._learned))]


class GuestNetwork:
    """One guest's namespace with a tap, its link to the host, its rules and its name server.

    It is built, then given policies, then closed, even if building failed.
    """

    namespace: int
    far_end: int
    """What the guest is joined to: /dev/net/tun, opened in `namespace`, or a namespace with an end of a veth pair."""

    def __init__(self, gateway: Gateway, veth: bool) -> None:
        self._gateway, self._veth = gateway, veth
        self._policy: Policy | None = None
        self._learned: tuple[str, ...] = ()
        self._closed = False
        self._outages_reported = gateway.outages.count
        self._changing = asyncio.Lock()
        self._slow_lookups = Stalls()
        self._dns = dns_proxy.DnsProxy(gateway.upstream, self._resolves, self._on_resolved)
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

    @property
    def is_open(self) -> bool:
        return bool(self._policy)

    def stalls(self, since: float) -> list[Span]:
        return self._slow_lookups.since(since) + self._gateway.outages.stops.since(since)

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
                with self._slow_lookups.during(GRACE):  # The guest gets its answer only once the rules allow it.
                    await self._update(self._policy)

    def _build(self) -> tuple[socket.socket, socket.socket]:
        self._link, made = self._gateway.links.add(self._policy, self._learned, self._veth)
        self.namespace, self.far_end, *sockets = made
        self._resources.callback(os.close, self.namespace)
        self._resources.callback(os.close, self.far_end)
        self._resources.callback(self._gateway.links.forget, self.namespace)
        datagrams, streams = (self._resources.enter_context(socket.socket(fileno=each)) for each in sockets)
        datagrams.setblocking(False)
        streams.setblocking(False)
        return datagrams, streams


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
async def _host_forwarding(links: DirectLinks | HelperLinks) -> AsyncIterator[None]:
    # Turning it on would make the host a router, and would outlast this server.
    if Path("/proc/sys/net/ipv4/ip_forward").read_text().strip() == "0":
        raise MachineError("the host does not forward packets; run `sysctl -w net.ipv4.ip_forward=1`")
    with open(netns.current(), "rb") as host:
        try:
            await in_thread(links.load, host.fileno(), rules.for_host(f"treesearch_{secrets.token_hex(4)}"))
            yield
        finally:
            await in_thread(links.forget, host.fileno())
