"""Where an image is: its reference, read as Docker reads it, and the mirrors of its registry."""

import ipaddress
import re
from dataclasses import dataclass
from urllib.parse import urlsplit

from storage.oci.errors import ImageError

DIGEST = r"sha256:[0-9a-f]{64}|sha512:[0-9a-f]{128}"
_PART = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
_HOST = r"(?:[A-Za-z0-9][A-Za-z0-9.-]*|\[[0-9A-Fa-f:]+\])(?::(?P<port>[0-9]{1,5}))?"
_REST = re.compile(rf"({_PART}(?:/{_PART})*)(?::(\w[\w.-]{{0,127}}))?(?:@({DIGEST}))?", re.ASCII)
HUB = "registry-1.docker.io"
_MIRROR = re.compile(rf"(?:(?P<of>[^=]+?)\s*=\s*)?(?P<scheme>(?i:https?)://)?(?P<host>{_HOST})(?P<path>/[\w./-]*)?")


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
        found, address = _REST.fullmatch(rest), re.fullmatch(_HOST, host)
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


@dataclass(frozen=True)
class Mirror:
    """Another place to ask for a registry's images."""

    of: str
    address: str
    """A host, after its scheme if one was given."""
    prefix: str
    """What it puts before the names of the registry's repositories."""


def parse_mirrors(text: str) -> list[Mirror]:
    """Each is a URL, for Docker Hub, or REGISTRY=URL. There are commas between them."""
    mirrors = []
    for number, entry in enumerate(filter(None, map(str.strip, text.split(","))), 1):
        if not (found := _MIRROR.fullmatch(entry)):  # It is not quoted, since it may hold a password.
            raise ImageError(f"mirror {number} must be written as URL or REGISTRY=URL, with no password in it")
        prefix = f"{found['path'] or ''}/".removeprefix("/v2/").strip("/")
        address = f"{found['scheme'] or ''}{found['host']}".lower()
        mirrors.append(Mirror(registry_name(found["of"] or HUB), address, prefix and f"{prefix}/"))
    return mirrors
