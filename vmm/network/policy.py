"""What the entries of an allow list and a deny list mean."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from ipaddress import IPv4Network, collapse_addresses

from vmm.machine import MachineError

EVERYWHERE = IPv4Network("0.0.0.0/0")
CLOSED = tuple(
    IPv4Network(span)
    for span in (
        *("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10", "198.18.0.0/15"),
        *("169.254.0.0/16", "168.63.129.16/32", "192.0.0.0/24"),  # where clouds keep their metadata services
        *("0.0.0.0/8", "127.0.0.0/8", "224.0.0.0/4", "240.0.0.0/4"),
    )
)


class NetworkOff(MachineError):
    def __init__(self, message: str = "this server has networking off; start it with TREESEARCH_NETWORK=true") -> None:
        super().__init__(message)


@dataclass(frozen=True)
class Policy:
    """Entries are IPv4 addresses and ranges, and lower-case host names that may begin with `*`. `allow` wins."""

    allow: tuple[str, ...]
    deny: tuple[str, ...]

    @cached_property
    def allowed(self) -> list[IPv4Network]:
        return list(collapse_addresses(_ranges(self.allow)))

    @cached_property
    def denied(self) -> list[IPv4Network]:
        return list(collapse_addresses(_ranges(self.deny)))

    @cached_property
    def opened(self) -> list[IPv4Network]:
        """Entries so specific that they open even the host or a closed range. "0.0.0.0/0" means only the internet."""
        specific = (each for each in _ranges(self.allow) if each.prefixlen == 32 or any(map(each.subnet_of, CLOSED)))
        return list(collapse_addresses(specific))

    def allows_name(self, name: str) -> bool:
        return _matches(name, self.allow)

    def resolves(self, name: str) -> bool:
        """A guest that is denied everything else could still talk to anyone through the names that it looks up."""
        sealed = EVERYWHERE in self.denied and EVERYWHERE not in self.allowed
        return self.allows_name(name) or not (sealed or _matches(name, self.deny))


def _ranges(entries: tuple[str, ...]) -> list[IPv4Network]:
    ranges = []
    for entry in entries:
        with suppress(ValueError):
            ranges.append(IPv4Network(entry))
    return ranges


def _matches(name: str, entries: tuple[str, ...]) -> bool:
    return name in entries or any(entry[0] == "*" and name.endswith(entry[1:]) for entry in entries)
