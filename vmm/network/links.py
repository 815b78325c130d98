"""The work on guests' networks that takes privileges. A root server does it itself; see `helper` for any other."""

import errno
import os
import random
import socket
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from pyroute2 import IPRoute, NetlinkError

from envd.guest.network import GATEWAY, GUEST
from vmm.confinement import netns
from vmm.machine import GUEST_MAC, MachineError
from vmm.network import rules
from vmm.network.nftables import Nftables
from vmm.network.policy import Policy

_GATEWAY_MAC = "06:00:00:00:00:01"  # A restored guest remembers it.
_NIC = "eth0"
_DNS = socket.SOCK_DGRAM, socket.SOCK_STREAM
_SETTINGS = {"ipv4/ip_forward": "1", "ipv4/icmp_ratemask": "0", "ipv6/conf/default/disable_ipv6": "1"}


class Descriptors(NamedTuple):
    """One guest's namespace, and what was opened inside it. It lasts until these are closed and it is forgotten."""

    namespace: int
    far_end: int
    """/dev/net/tun, or the namespace that has the guest's end of a veth pair."""
    datagrams: int
    streams: int


class DirectLinks:
    """Links to the namespace of this process, which must have privileges there.

    Every call blocks, and raises MachineError if it fails.
    """

    def __init__(self) -> None:
        self._nftables: dict[int, Nftables] = {}  # Kept, because closing one waits for the kernel.

    def add(self, policy: Policy | None, learned: Iterable[str], veth: bool) -> tuple[rules.VethPair, Descriptors]:
        """A namespace with a tap or a `veth` pair for the guest, a link to the outside, rules, and DNS sockets."""
        try:
            with ExitStack() as stack:
                with netns.inside(None):
                    stack.callback(os.close, namespace := netns.current())
                    stack.callback(os.close, far_end := _make_veth_pair() if veth else _make_and_open_tap())
                link = _join_to_host(namespace)
                with ExitStack() as on_failure, netns.inside(namespace):
                    on_failure.callback(self.forget, namespace)
                    self.load(namespace, rules.for_guest(link, policy, learned))
                    _configure(link)
                    datagrams, streams = (stack.enter_context(socket.socket(type=kind)) for kind in _DNS)
                    datagrams.bind((GATEWAY, 53))
                    streams.bind((GATEWAY, 53))
                    streams.listen()
                    kept = Descriptors(*map(os.dup, (namespace, far_end, datagrams.fileno(), streams.fileno())))
                    on_failure.pop_all()
                    return link, kept
        except (OSError, NetlinkError) as error:
            raise MachineError(f"a guest's network could not be made: {error}") from error

    def load(self, namespace: int, script: str) -> None:
        """Run an nftables script in a namespace."""
        if (key := os.fstat(namespace).st_ino) not in self._nftables:
            with netns.inside(namespace):
                self._nftables[key] = Nftables()
        self._nftables[key].run(script)

    def forget(self, namespace: int) -> None:
        """Let go of a namespace that was added or loaded."""
        if nftables := self._nftables.pop(os.fstat(namespace).st_ino, None):
            nftables.close()


def make_router() -> None:
    """Have this namespace forward to a tap, which keeps its address and route while pasta comes and goes."""
    try:
        _make_tap()
        with IPRoute() as router:
            tap = socket.if_nametoindex(netns.TAP)
            router.link("set", index=tap, state="up")
            router.addr("add", index=tap, address=str(rules.ROUTER.ip), prefixlen=rules.ROUTER.network.prefixlen)
            router.route("add", gateway=str(rules.PASTA))
    except (OSError, NetlinkError) as error:
        raise MachineError(f"the namespace for pasta could not be made: {error}") from error


def _apply_settings() -> None:
    for name, value in _SETTINGS.items():
        _set(name, value)


def _make_tap() -> None:
    _apply_settings()
    os.close(netns.open_tap(os.getegid()))  # Firecracker opens it with no privileges.


def _make_and_open_tap() -> int:
    _make_tap()
    return os.open(netns.TUN, os.O_RDWR)


def _make_veth_pair() -> int:
    """One end stands in for the tap. The other is set up as a VM's NIC, in a new namespace, which is returned."""
    _apply_settings()
    with open(netns.current(), "rb") as outer, netns.inside(None), IPRoute() as inner:
        _apply_settings()
        _set("ipv4/ip_forward", "0")
        peer = {"ifname": netns.TAP, "net_ns_fd": outer.fileno()}
        inner.link("add", ifname=_NIC, kind="veth", address=GUEST_MAC, peer=peer)
        for name in ("lo", _NIC):
            inner.link("set", index=socket.if_nametoindex(name), state="up")
        inner.addr("add", index=socket.if_nametoindex(_NIC), address=GUEST, prefixlen=30)
        inner.route("add", gateway=GATEWAY)
        return netns.current()


def _join_to_host(namespace: int) -> rules.VethPair:
    with IPRoute() as host:
        link = _claim_link(host, namespace)
        index = socket.if_nametoindex(link.name)
        _set(f"ipv6/conf/{link.name}/disable_ipv6", "1")
        host.addr("add", index=index, address=str(link.host), prefixlen=rules.LINK_PREFIX)
        host.link("set", index=index, state="up")
    return link


def _claim_link(host: IPRoute, namespace: int) -> rules.VethPair:
    """A link's name stands for its addresses, and the kernel gives a name to only one of the host's servers."""
    first = random.randrange(rules.MAX_LINKS)
    for number in range(first, first + rules.MAX_LINKS):
        link = rules.VethPair(number % rules.MAX_LINKS)
        try:
            host.link("add", ifname=link.name, kind="veth", peer={"ifname": rules.UPLINK, "net_ns_fd": namespace})
            return link
        except NetlinkError as error:
            if error.code != errno.EEXIST:
                raise
    raise MachineError(f"this host already has {rules.MAX_LINKS} guests with a network")


def _configure(link: rules.VethPair) -> None:
    with IPRoute() as inner:
        tap, uplink = socket.if_nametoindex(netns.TAP), socket.if_nametoindex(rules.UPLINK)
        inner.link("set", index=tap, address=_GATEWAY_MAC, state="up")
        inner.link("set", index=uplink, state="up")
        inner.addr("add", index=tap, address=GATEWAY, prefixlen=30)
        for address in (link.plain, link.trusted):
            inner.addr("add", index=uplink, address=str(address), prefixlen=rules.LINK_PREFIX)
        inner.route("add", gateway=str(link.host))


def _set(name: str, value: str) -> None:
    if (setting := Path("/proc/sys/net", name)).exists():  # A kernel may have no IPv6.
        setting.write_text(value)
