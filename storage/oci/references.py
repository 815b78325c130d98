"""Image references, read as Docker reads them."""

import ipaddress
import re
from dataclasses import dataclass
from urllib.parse import urlsplit

from storage.oci.errors import ImageError

DIGEST = r"sha256:[0-9a-f]{64}|sha512:[0-9a-f]{128}"
_PART = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
HOST = r"(?:[A-Za-z0-9][A-Za-z0-9.-]*|\[[0-9A-Fa-f:]+\])(?::(?P<port>[0-9]{1,5}))?"
_REST = re.compile(rf"({_PART}(?:/{_PART})*)(?::(\w[\w.-]{{0,127}}))?(?:@({DIGEST}))?", re.ASCII)
HUB = "registry-1.docker.io"


@dataclass(frozen=True)
class Reference:
    registry: str
    repository: str
    version: str
    """A tag or a digest."""

    @classmethod
    def parse(cls, text: str) -> "Reference":
        host, slash, rest = (name := text.strip().removeprefix("docker://")).partition("/")
        if not (slash and (host == "localhost" or set(host) & set(".:"))):
            host, rest = HUB, name
        found, address = _REST.fullmatch(rest), re.fullmatch(HOST, host)
        if not (found and address and int(address["port"] or 0) < 1 << 16):
            raise ImageError(f"{text!r} is not an image reference: write [HOST/]name[:TAG][@DIGEST], in lower case")
        repository, tag, digest = found.groups()
        if (host := registry_name(host)) == HUB and "/" not in repository:
            repository = f"library/{repository}"
        return cls(host, repository, digest or tag or "latest")

    def __str__(self) -> str:
        return f"{self.registry}/{self.repository}{'@' if ':' in self.version else ':'}{self.version}"


def canonical(name: str) -> str:
    """The same for all spellings of one reference. A name that is no reference stays as it is."""
    try:
        return str(Reference.parse(name))
    except ImageError:
        return name


def registry_name(host: str) -> str:
    """It may be written as a URL, as Docker's configuration has it."""
    host = host.strip().lower().split("://")[-1].partition("/")[0]
    return HUB if host in ("docker.io", "index.docker.io") else host


def is_loopback(url: str) -> bool:
    try:
        host = urlsplit(url).hostname or ""
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
