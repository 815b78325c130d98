"""Turning tar members into the changes that envd's `unpack` makes, and sending those in batches."""

import posixpath
import stat
import tarfile
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from storage.concurrency import in_thread
from storage.oci.tars import CHUNK, members, rooted
from treesearch.errors import InvalidRequest, NoSpace
from treesearch.guest.client import GuestClient
from treesearch.worker.error_mapping import ServerFull

Change = list[Any]

XATTR = "SCHILY.xattr."
# Overlayfs's marks and the labels of another host mean nothing here, and ext4 refuses macOS's names.
_KEPT_XATTRS = "user.", "security.capability", "system.posix_acl_", "trusted."
_DEVICES = {tarfile.CHRTYPE: stat.S_IFCHR, tarfile.BLKTYPE: stat.S_IFBLK, tarfile.FIFOTYPE: stat.S_IFIFO}
_WHITEOUT, _OPAQUE = ".wh.", ".wh..wh..opq"
_BATCH_BYTES = 2 << 20
_CHANGE_BYTES = 4096


def layer(archive: tarfile.TarFile) -> Iterator[Change]:
    """Whiteouts hide only what lower layers hold, wherever they stand in the archive, so they go first."""
    kept = []
    for member in members(archive):
        folder, name = posixpath.split(path := rooted(member.name))
        if name == _OPAQUE:
            yield ["hide", folder, None]
        elif name.startswith(_WHITEOUT):
            if (hidden := name.removeprefix(_WHITEOUT)) in ("", ".", ".."):
                raise InvalidRequest(f"{member.name!r} is a whiteout of nothing")
            yield ["hide", folder, hidden]
        else:
            kept.append((member, path))
    yield from placed(archive, kept, lambda member: rooted(member.linkname), "folder")


def placed(
    archive: tarfile.TarFile,
    places: list[tuple[tarfile.TarInfo, str]],
    link_target: Callable[[tarfile.TarInfo], str | None],
    folders: str,
) -> Iterator[Change]:
    """A hard link for which `link_target` has no path becomes a copy."""
    for member, path in places:
        attributes = _attributes(member)
        if member.isdir():
            yield [folders, path, attributes]
        elif path == "/":
            raise InvalidRequest(f"{member.name!r} would replace the root folder")
        elif member.issym():
            yield ["symlink", path, member.linkname, attributes]
        elif member.islnk() and (target := link_target(member)):
            yield ["link", path, target]
        elif member.type in _DEVICES:
            yield ["device", path, _DEVICES[member.type], member.devmajor, member.devminor, attributes]
        else:
            yield from _pieces(archive, member, path, attributes)
    yield from (["touch", path, member.mtime] for member, path in places if member.isdir())


def contents(archive: tarfile.TarFile, member: tarfile.TarInfo) -> Iterator[bytes]:
    try:
        file = archive.extractfile(member)
    except KeyError:
        raise InvalidRequest(f"{member.name!r} is a hard link to a file that its archive lacks") from None
    while file and (data := file.read(CHUNK)):
        yield data


async def send(guest: GuestClient, changes: Iterable[Change], progress: Callable[[int], None] = lambda _: None) -> None:
    remaining = iter(changes)

    def take() -> tuple[list[Change], int]:
        batch, size = [], 0
        for change in remaining:
            batch.append(change)
            size += len(change[2]) if change[0] == "file" else 0
            if size + len(batch) * _CHANGE_BYTES >= _BATCH_BYTES:
                break
        return batch, size

    while (taken := await in_thread(take))[0]:
        try:
            await guest.disk.unpack(taken[0])
        except ServerFull:
            raise
        except NoSpace as error:
            raise NoSpace(f"{error}; the guest's disk is full, so raise `disk_mib`") from error
        progress(taken[1])


def _pieces(archive: tarfile.TarFile, member: tarfile.TarInfo, path: str, attributes: list[Any]) -> Iterator[Change]:
    pieces = contents(archive, member)
    data, offset = next(pieces, b""), 0
    for following in pieces:
        if not offset or data.strip(b"\0"):  # Zeros become a hole.
            yield ["file", path, data, offset, None]
        data, offset = following, offset + len(data)
    yield ["file", path, data, offset, attributes]


def _attributes(member: tarfile.TarInfo) -> list[Any]:
    if not (0 <= min(member.uid, member.gid) <= max(member.uid, member.gid) < 2**32 and abs(member.mtime) < 2**62):
        raise InvalidRequest(f"{member.name!r} has an owner or a time that is out of range")
    xattrs = {
        name: value.encode(errors="surrogateescape")
        for key, value in member.pax_headers.items()
        if key.startswith(XATTR)
        and (name := key.removeprefix(XATTR)).startswith(_KEPT_XATTRS)
        and not name.startswith(("trusted.overlay.", "user.overlay."))
    }
    return [member.mode & 0o7777, member.uid, member.gid, member.mtime, xattrs]
