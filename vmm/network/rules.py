"""The packet rules: one fixed table on the host, and one in each guest's namespace that follows its policy."""

from collections.abc import Iterable
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv4Interface, IPv4Network

from envd.guest.network import GATEWAY, GUEST
from vmm.confinement.netns import TAP
from vmm.network.policy import CLOSED, Policy

LINKS = IPv4Network("246.83.0.0/16")
"""Reserved addresses, so they hide nothing that the host may want to reach. They never leave it."""
LINK_PREFIX = 29
MAX_LINKS = 1 << (LINK_PREFIX - LINKS.prefixlen)
UPLINK = "uplink"
_LINK_NAME = "tsnet"
ROUTER, PASTA = IPv4Interface("246.84.0.2/30"), IPv4Address("246.84.0.1")
"""The ends of an ordinary user's way out, which are reserved addresses too."""

_REFUSE = "meta l4proto tcp reject with tcp reset; reject"


@dataclass(frozen=True)
class VethPair:
    """The veth pair from the host to one guest's namespace."""

    number: int

    @property
    def name(self) -> str:
        return f"{_LINK_NAME}{self.number}"

    @property
    def host(self) -> IPv4Address:
        return LINKS[self.number * 8 + 1]

    @property
    def plain(self) -> IPv4Address:
        return self.host + 1

    @property
    def trusted(self) -> IPv4Address:
        """The source of what the policy opens by address. Only the host knows its own addresses, so it must be told."""
        return self.host + 2


def for_host(table: str) -> str:
    """`flags owner` has the kernel drop the table when its server ends, and keeps others from flushing it."""
    return f"table inet {table} {{ flags owner; {_beyond_links()} }}"


def for_router(host_addresses: Iterable[IPv4Network], restarts: int) -> str:
    """The same for the namespace that stands in for the host, whose tap leads to pasta."""
    # pasta binds the same UDP port on the host, so that must be one that no service wants.
    ephemeral = "meta l4proto udp masquerade to :32768-60999 fully-random"
    return f"""
    flush ruleset
    table inet router {{
        {_beyond_links(host_addresses, ephemeral)}
        set refused {{ type ipv4_addr . ipv4_addr . inet_service; flags dynamic; timeout 3s; }}
        chain through {{
            type filter hook forward priority 0
            # It is for a guest that has gone. A reset frees pasta's socket.
            iifname {TAP} oifname {TAP} goto refuse
            # Its socket went with an earlier pasta.
            ct state new ct mark set {restarts}
            ct mark != {restarts} goto refuse
            # Debian 12's pasta refuses a connection by a reset with no ACK, which guests ignore. Refuse the next try.
            iifname {TAP} tcp flags == rst ct status & assured == 0 add @refused {{ ip daddr . ip saddr . tcp sport }}
            tcp flags == syn ip saddr . ip daddr . tcp dport @refused goto refuse
        }}
    }}
    """


def _beyond_links(host_addresses: Iterable[IPv4Network] = (), hide_first: str = "") -> str:
    return f"""
        chain refuse {{ {_REFUSE}; }}
        chain guard {{
            # Ahead of any port forwarding, which would disguise the host as somewhere else.
            type filter hook prerouting priority -150
            iifname != "{_LINK_NAME}*" accept
            meta nfproto ipv6 drop
            ip saddr & 0.0.0.7 == 0.0.0.3 accept
            fib daddr type != unicast goto refuse
            {_rule("ip daddr", host_addresses, "goto refuse")}
        }}
        chain hide {{
            type nat hook postrouting priority 100
            iifname != "{_LINK_NAME}*" accept
            {hide_first}
            ip saddr {LINKS} masquerade
        }}
    """


def for_guest(link: VethPair, policy: Policy | None, learned: Iterable[str]) -> str:
    """Every packet is judged, in both directions, so a change also ends the connections that it no longer allows."""
    verdicts = look_ups = trust = ""
    if policy:
        look_ups = f"ip daddr {GATEWAY} meta l4proto {{ udp, tcp }} th dport 53 goto look_ups"
        trust = _rule("ip daddr", policy.opened, f"snat ip to {link.trusted} fully-random")
        peer = "ct original ip daddr"
        verdicts = f"""
            {_rule(peer, policy.opened, "accept")}
            ct reply ip daddr {link.trusted} goto refuse
            {_rule(peer, CLOSED, "goto refuse")}
            {_rule(peer, policy.allowed, "accept")}
            {_rule(peer, learned, "accept")}
            {_rule(peer, policy.denied, "goto refuse")}
            accept
        """
    return f"""
    flush ruleset
    table inet guest {{
        chain refuse {{ iifname != {TAP} drop; {_REFUSE}; }}
        chain look_ups {{ limit rate 200/second burst 500 packets accept; drop; }}
        chain inward {{
            type filter hook input priority 0; policy drop
            iifname != {TAP} drop
            {look_ups}
            goto refuse
        }}
        chain outward {{
            # Firecracker runs in this namespace, and must send nothing of its own.
            type filter hook output priority 0
            oifname {UPLINK} ct state != related drop
        }}
        chain through {{
            type filter hook forward priority 0; policy drop
            meta nfproto ipv6 drop
            ct state invalid drop
            ct original ip saddr != {GUEST} drop
            iifname {UPLINK} ct direction original drop
            # It was open at the capture. The far end would reset it too, but Debian 12's pasta would say nothing.
            ct state new tcp flags & (syn | ack) != syn goto refuse
            # The host remembers each connection, in a table that all its programs share.
            ct state new limit rate over 500/second burst 2000 packets drop
            {verdicts or "goto refuse"}
        }}
        chain hide {{
            # Clones choose the same ports, and one may inherit the link of another.
            type nat hook postrouting priority 100
            oifname != {UPLINK} accept
            {trust}
            snat ip to {link.plain} fully-random
        }}
    }}
    """


def _rule(field: str, addresses: Iterable[object], verdict: str) -> str:
    listed = ", ".join(map(str, addresses))
    return f"{field} {{ {listed} }} {verdict}" if listed else ""
