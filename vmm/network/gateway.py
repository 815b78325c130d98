"""The host's side of all its guests' networks."""

import os
import secrets
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

from vmm.machine import MachineError
from vmm.network import names, rules
from vmm.network.nftables import Nftables
from vmm.network.policy import Policy
from vmm.network.slot import Slot
from vmm.tasks import in_thread

_MOST_POLICIES, _MOST_ADDRESSES = 256, 1024


class Gateway:
    def __init__(self, upstream: names.Upstream) -> None:
        self.upstream = upstream
        self.latest: Policy | None = None
        self._learned: dict[Policy | None, tuple[str, ...]] = {}

    def slot(self) -> Slot:
        return Slot(self)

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
            if os.geteuid():
                raise MachineError("it needs root; run the server as root, or unset TREESEARCH_NETWORK")
            # Turning it on would make the host a router, and would outlast this server.
            if Path("/proc/sys/net/ipv4/ip_forward").read_text().strip() == "0":
                raise MachineError("the host does not forward packets; run `sysctl -w net.ipv4.ip_forward=1`")
            gateway = Gateway(await in_thread(names.upstream, resolvers))
            trial = gateway.slot()
            try:
                await trial.build()
            finally:
                await trial.close()
            nftables = await in_thread(Nftables)
            stack.push_async_callback(in_thread, nftables.close)
            await in_thread(nftables.run, rules.for_host(f"treesearch_{secrets.token_hex(4)}"))
        except MachineError as error:
            raise MachineError(f"networking cannot start: {error}") from error
        yield gateway
