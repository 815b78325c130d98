"""One guest's network: a namespace with a tap, a link to the host, rules and a name server."""

import asyncio
import errno
import os
import random
import socket
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING

from pyroute2 import IPRoute, NetlinkError

from envd.guest.network import GATEWAY
from vmm.machine import MachineError
from vmm.network import namespace, rules
from vmm.network.names import Names
from vmm.network.nftables import Nftables
from vmm.network.policy import Policy
from vmm.tasks import in_thread

if TYPE_CHECKING:
    from vmm.network.gateway import Gateway

_GATEWAY_MAC = "06:00:00:00:00:01"  # A restored guest remembers it.
_SETTINGS = {"ipv4/ip_forward": "1", "ipv4/icmp_ratemask": "0", "ipv6/conf/default/disable_ipv6": "1"}


class Slot:
    """Built, then given policies, then closed, even if building failed."""

    namespace: int

    def __init__(self, gateway: "Gateway") -> None:
        self._gateway = gateway
        self._policy: Policy | None = None
        self._learned: tuple[str, ...] = ()
        self._closed = False
        self._changing = asyncio.Lock()
        self._names = Names(gateway.upstream, self._resolves, self._found)
        self._resources = ExitStack()

    async def build(self) -> None:
        """It starts with the policy that was last asked for, so that a fork seldom has to change it."""
        self._policy = self._gateway.latest
        self._learned = self._gateway.learned(self._policy)
        try:
            self._names.serve(*await in_thread(self._build))
        except (OSError, NetlinkError) as error:
            raise MachineError(f"a guest's network could not be made: {error}") from error

    async def enforce(self, policy: Policy | None) -> None:
        self._gateway.latest = policy
        async with self._changing:
            await self._update(policy)

    async def close(self) -> None:
        await self._names.close()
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
            self._nftables.run(rules.for_guest(self._link, policy, learned))
            self._policy, self._learned = policy, learned

        await in_thread(apply)

    def _resolves(self, name: str) -> bool:
        return bool(self._policy and self._policy.resolves(name))

    async def _found(self, name: str, addresses: list[str]) -> None:
        async with self._changing:
            if self._policy and self._policy.denied and self._policy.allows_name(name):
                self._gateway.learn(self._policy, addresses)
                await self._update(self._policy)

    def _build(self) -> tuple[socket.socket, socket.socket]:
        with namespace.inside(None):
            self.namespace = namespace.current()
            self._resources.callback(os.close, self.namespace)
            for name, value in _SETTINGS.items():
                _set(name, value)
            os.close(namespace.open_tap())
        with IPRoute() as host:
            index = self._claim_link(host)
            _set(f"ipv6/conf/{self._link.name}/disable_ipv6", "1")
            host.addr("add", index=index, address=str(self._link.host), prefixlen=rules.LINK_PREFIX)
            host.link("set", index=index, state="up")
        with namespace.inside(self.namespace), IPRoute() as inner:
            self._nftables = self._resources.enter_context(closing(Nftables()))
            self._nftables.run(rules.for_guest(self._link, self._policy, self._learned))
            tap, uplink = socket.if_nametoindex(namespace.TAP), socket.if_nametoindex(rules.UPLINK)
            inner.link("set", index=tap, address=_GATEWAY_MAC, state="up")
            inner.link("set", index=uplink, state="up")
            inner.addr("add", index=tap, address=GATEWAY, prefixlen=30)
            for address in (self._link.plain, self._link.trusted):
                inner.addr("add", index=uplink, address=str(address), prefixlen=rules.LINK_PREFIX)
            inner.route("add", gateway=str(self._link.host))
            datagrams, streams = self._bind(socket.SOCK_DGRAM), self._bind(socket.SOCK_STREAM)
            streams.listen()
            return datagrams, streams

    def _claim_link(self, host: IPRoute) -> int:
        """A link's name stands for its addresses, and the kernel gives a name to only one of the host's servers."""
        first = random.randrange(rules.MOST_LINKS)
        for number in range(first, first + rules.MOST_LINKS):
            self._link = rules.Link(number % rules.MOST_LINKS)
            peer = {"ifname": rules.UPLINK, "net_ns_fd": self.namespace}
            try:
                host.link("add", ifname=self._link.name, kind="veth", peer=peer)
                return socket.if_nametoindex(self._link.name)
            except NetlinkError as error:
                if error.code != errno.EEXIST:
                    raise
        raise MachineError(f"this host already has {rules.MOST_LINKS} guests with a network")

    def _bind(self, kind: int) -> socket.socket:
        bound = self._resources.enter_context(socket.socket(socket.AF_INET, kind | socket.SOCK_NONBLOCK))
        bound.bind((GATEWAY, 53))
        return bound


def _set(name: str, value: str) -> None:
    if (setting := Path("/proc/sys/net", name)).exists():  # A kernel may have no IPv6.
        setting.write_text(value)
