"""Firecracker's official release, fetched once and trusted by its checksum alone."""

import hashlib
import io
import tarfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import httpx

from storage.cache import staged_in
from storage.store import sync
from vmm.machine import MachineError

_LARGEST_ARCHIVE = 64 << 20


@dataclass(frozen=True)
class Release:
    version: str
    architecture: str
    sha256: str
    base_url: str = "https://github.com/firecracker-microvm/firecracker/releases/download"

    @property
    def tag(self) -> str:
        return f"v{self.version}-{self.architecture}"

    @property
    def url(self) -> str:
        return f"{self.base_url}/v{self.version}/firecracker-{self.tag}.tgz"

    def binary(self, cache: Path) -> Path:
        """Where `fetch_firecracker` puts it."""
        return cache / f"firecracker-{self.tag}" / "firecracker"


PINNED = Release("1.17.0", "x86_64", "06094a1108ae9e82aa4c23a775aa92758f53f1175d422270d9d6162cb9ade558")
EARLIER = (Release("1.12.1", "x86_64", "0a75e67ef6e4c540a2cf248b06822b0be9820cbba9fe19f9e0321200fe76ff6b"),)
"""Every series that was ever pinned stays here, because stored nodes need it."""


def fetch_firecracker(cache: Path, progress: Callable[[str], None], release: Release = PINNED) -> Path:
    """The `firecracker` binary, with `jailer` beside it. Blocks while it downloads them, the first time."""
    binary = release.binary(cache)
    if binary.exists():
        return binary
    progress(f"Downloading Firecracker {release.version}")
    archive = _download(release)
    binary.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        members = {Path(member.name).name: member for member in tar}
        for name in ("jailer", "firecracker"):  # the last one marks the folder complete
            member = members.get(f"{name}-{release.tag}")
            if not (program := member and tar.extractfile(member)):
                raise MachineError(f"{release.url} holds no {name}")
            _install(program.read(), binary.with_name(name))
    return binary


def fetch_all(cache: Path, progress: Callable[[str], None]) -> None:
    """For a host that will be offline by the time that an old node needs its release."""
    for release in (PINNED, *EARLIER):
        fetch_firecracker(cache, progress, release)


def _download(release: Release) -> bytes:
    archive = bytearray()
    try:
        with httpx.stream("GET", release.url, follow_redirects=True, timeout=15) as response:
            if not response.is_success:
                raise MachineError(f"{release.url} answered {response.status_code}")
            for chunk in response.iter_bytes():
                archive += chunk
                if len(archive) > _LARGEST_ARCHIVE:
                    break
    except httpx.HTTPError as error:
        raise MachineError(f"{release.url} could not be downloaded ({error})") from error
    if hashlib.sha256(archive).hexdigest() != release.sha256:
        raise MachineError(f"{release.url} does not match its pinned checksum")
    return bytes(archive)


def _install(program: bytes, path: Path) -> None:
    """Whole or not at all, even with another process doing the same."""
    with staged_in(path.parent) as draft:
        draft.write_bytes(program)
        sync(draft)
        draft.chmod(0o755)
        draft.replace(path)
