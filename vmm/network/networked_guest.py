"""A guest's side of the gateway, which works alike on a server that has none."""

from contextlib import AbstractContextManager, AsyncExitStack, nullcontext
from typing import TYPE_CHECKING

from storage.stalls import Span, Stalls
from vmm.network.policy import NetworkOff, Policy

if TYPE_CHECKING:
    from vmm.network.gateway import Gateway, GuestNetwork


class NetworkedGuest:
    """The part of a `Guest` that is the same for any runtime."""

    _network: "GuestNetwork | None" = None

    async def set_network(self, policy: Policy | None) -> None:
        if self._network:
            await self._network.enforce(policy)
        elif policy:
            raise NetworkOff

    async def set_fork_network(self, policy: Policy | None) -> None:
        await self.set_network(policy)
        if self._network:
            self._network.forget_outages()

    def relying_on_network(self) -> AbstractContextManager[None]:
        return self._network.relied_on() if self._network else nullcontext()

    async def _build_network(self, gateway: "Gateway | None", resources: AsyncExitStack, veth: bool = False) -> None:
        if gateway:
            self._network = gateway.new_network(veth)
            resources.push_async_callback(self._network.close)
            await self._network.build()

    def _outside_stalls(self, loop: Stalls, since: float, through_loop: bool) -> list[Span]:
        """Those of an open network, and of the event loop, where that network's name server runs."""
        if self._network and self._network.is_open:
            return self._network.stalls(since) + loop.since(since)
        return loop.since(since) if through_loop else []
