"""Where a blob that is not on this host can be read."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from storage.errors import BadFormat, Unavailable
from storage.oci.errors import ImageError
from storage.sources import Source
from storage.zfile import ZFile


@dataclass(frozen=True)
class Copy:
    content: str
    """The SHA-256 of its plain form. That is the blob's digest, unless it holds only part of a layer."""
    stored: Source
    wrapped: bool = False
    """Whether `stored` is a ZFile around the plain form."""

    def plain(self) -> Source:
        return ZFile(self.stored) if self.wrapped else self.stored

    def require(self, actual: str) -> None:
        if actual != self.content:
            raise BadFormat("is damaged: its contents do not match its name")


class Origin(Protocol):
    """It must survive pickling, since the disk server reads from it too."""

    def copies(self, digest: str) -> list[Copy]:
        """Empty if it lacks the blob. Raises `Unavailable` if it cannot tell."""


@dataclass(frozen=True)
class Registries:
    """Foreign layers, each in the registry that a file in `folder` describes."""

    folder: Path

    def copies(self, digest: str) -> list[Copy]:
        try:
            described = json.loads((self.folder / digest).read_bytes())
        except FileNotFoundError:
            return []
        from storage.oci import registry  # Its HTTP client would slow every start of the disk server.

        blob = registry.Blob(registry.Origin(**described["origin"]), f"sha256:{digest}", described["size"])
        return [Copy(digest, _InRegistry(blob, blob.size))]


@dataclass(frozen=True)
class _InRegistry:
    blob: Source
    size: int

    def read(self, offset: int, length: int) -> bytes:
        try:
            return self.blob.read(offset, length)
        except ImageError as error:
            raise Unavailable(str(error)) from error
