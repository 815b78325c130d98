"""Writes the "newc" archives that the kernel unpacks as an initramfs."""

import stat
from collections.abc import Mapping
from pathlib import PurePosixPath


def archive(files: Mapping[str, bytes], devices: Mapping[str, tuple[int, int]]) -> bytes:
    """Executable files and character devices (major, minor), with the folders above them. All belong to root."""
    folders = {str(parent) for name in (*files, *devices) for parent in PurePosixPath(name).parents[:-1]}
    members = [_member(name, stat.S_IFDIR | 0o755) for name in sorted(folders)]
    members += [_member(name, stat.S_IFCHR | 0o600, device=device) for name, device in devices.items()]
    members += [_member(name, stat.S_IFREG | 0o755, data) for name, data in files.items()]
    return b"".join(members) + _member("TRAILER!!!", 0)


def _member(name: str, mode: int, data: bytes = b"", device: tuple[int, int] = (0, 0)) -> bytes:
    path = name.encode() + b"\0"
    # inode, mode, uid, gid, links, mtime, size, the device it is on, the device it is, name size, checksum
    fields = (0, mode, 0, 0, 1, 0, len(data), 0, 0, *device, len(path), 0)
    return _padded(b"070701" + b"".join(b"%08x" % field for field in fields) + path) + _padded(data)


def _padded(data: bytes) -> bytes:
    return data + bytes(-len(data) % 4)
