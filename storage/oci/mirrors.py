"""Other places to ask for a registry's images."""

import re
from dataclasses import dataclass

from storage.oci.errors import ImageError
from storage.oci.references import HOST, HUB, registry_name

_MIRROR = re.compile(rf"(?:(?P<of>[^=]+?)\s*=\s*)?(?P<scheme>(?i:https?)://)?(?P<host>{HOST})(?P<path>/[\w./-]*)?")


@dataclass(frozen=True)
class Mirror:
    of: str
    address: str
    """A host, after its scheme if one was given."""
    prefix: str
    """What it puts before the names of the registry's repositories."""


def parse(text: str) -> list[Mirror]:
    """Each is a URL, for Docker Hub, or REGISTRY=URL. There are commas between them."""
    mirrors = []
    for number, entry in enumerate(filter(None, map(str.strip, text.split(","))), 1):
        if not (found := _MIRROR.fullmatch(entry)):  # It is not quoted, since it may hold a password.
            raise ImageError(f"mirror {number} must be written as URL or REGISTRY=URL, with no password in it")
        prefix = f"{found['path'] or ''}/".removeprefix("/v2/").strip("/")
        address = f"{found['scheme'] or ''}{found['host']}".lower()
        mirrors.append(Mirror(registry_name(found["of"] or HUB), address, prefix and f"{prefix}/"))
    return mirrors
