"""What a guest may reach. With no `Network` at all, it reaches nothing."""

import re
from contextlib import suppress
from ipaddress import ip_network
from typing import Annotated

from pydantic import AfterValidator, Field

from treesearch.models.fields import Request

_HOST_NAME = re.compile(r"\*|(\*\.)?([a-z0-9_-]{1,63}\.)*[a-z][a-z0-9_-]{0,62}")


def _canonical(entry: str) -> str:
    text = entry.removeprefix("\ufeff").strip().lower()
    with suppress(ValueError):
        span = ip_network(text, strict=False)
        return str(span.network_address if span.num_addresses == 1 else span)
    with suppress(UnicodeError):
        if _HOST_NAME.fullmatch(name := text.encode("idna").decode().removesuffix(".")):
            return name
    raise ValueError(
        f"{entry!r} is not an address (192.0.2.1), a range (192.0.2.0/24) or a host name (example.com, *.example.com); "
        "leave out any scheme, port or path"
    )


def _not_ipv6(entry: str) -> str:
    if ":" in entry:
        raise ValueError(f"guests have no IPv6, so {entry} cannot be allowed; give an IPv4 address or a host name")
    return entry


Destination = Annotated[str, Field(max_length=255), AfterValidator(_canonical)]


class Network(Request):
    """The internet, less `deny`, plus `allow`. Private ranges, the host and other guests are closed unless allowed."""

    allow: list[Annotated[Destination, AfterValidator(_not_ipv6)]] = Field(
        default_factory=list, max_length=1000, description="Addresses, ranges or host names."
    )
    deny: list[Destination] = Field(default_factory=list, max_length=1000, description="`allow` wins over it.")
