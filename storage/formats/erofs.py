"""Writes an EROFS image in the form that gVisor can map: nothing compressed, inlined or chunked, and no attributes.

After the superblock come all inodes, then all folders, then each file on blocks of its own. Holes stay holes.
"""

import os
import stat
import struct
from collections import Counter
from collections.abc import Callable

from storage.formats.inodes import Inode
from storage.sectors import write_all

BLOCK = 4096

_MAGIC, _SUPERBLOCK_AT = 0xE0F5E1E2, 1024
_SLOT = 32
"""An inode's number is its offset in these."""
_INODE = struct.Struct("<HHH2xQIIIIqII16x")
_EXTENDED_AND_FLAT = 1
_ENTRY = struct.Struct("<QHBx")
_KINDS = stat.S_IFREG, stat.S_IFDIR, stat.S_IFCHR, stat.S_IFBLK, stat.S_IFIFO, stat.S_IFSOCK, stat.S_IFLNK


def write(root: Inode, descriptor: int, on_written: Callable[[int], None]) -> None:
    """Fill an empty file. `on_written` hears the length of each piece of a file's content."""
    links, parents = Counter({root: 2}), {root: root}
    for parent, _, file in root.walk():
        links[file] += 1
        if file.children is not None:
            links.update((file, parent))
            parents[file] = parent
    numbers = {file: (BLOCK + index * _INODE.size) // _SLOT for index, file in enumerate(links)}
    inodes = bytearray(len(numbers) * _INODE.size)
    end = 1 + _blocks(len(inodes))
    for file in sorted(numbers, key=lambda file: file.children is None):
        size = file.size
        if file.children is not None:
            size = len(listing := _listing({**file.children, b".": file, b"..": parents[file]}, numbers))
            write_all(descriptor, listing, end * BLOCK)
        else:
            for offset, data in file.content():
                write_all(descriptor, data, end * BLOCK + offset)
                on_written(len(data))
        number, place = numbers[file], end if size else file.device
        fields = file.mode, size, place, number, file.uid, file.gid, *divmod(file.mtime_ns, 10**9), links[file]
        _INODE.pack_into(inodes, number * _SLOT - BLOCK, _EXTENDED_AND_FLAT, 0, *fields)
        end += _blocks(size)
    write_all(descriptor, memoryview(inodes), BLOCK)
    superblock = struct.pack("<I8xBxHQ12xI", _MAGIC, BLOCK.bit_length() - 1, numbers[root], len(numbers), end)
    write_all(descriptor, superblock, _SUPERBLOCK_AT)
    os.ftruncate(descriptor, end * BLOCK)


def _listing(children: dict[bytes, Inode], numbers: dict[Inode, int]) -> bytes:
    """Names in order, for a binary search. Each block has its entries first and their names behind."""
    groups: list[list[bytes]] = [[]]
    room = BLOCK
    for name in sorted(children):
        if (room := room - _ENTRY.size - len(name)) < 0:
            groups.append([])
            room = BLOCK - _ENTRY.size - len(name)
        groups[-1].append(name)
    listing = bytearray()
    for names in groups:
        listing += bytes(-len(listing) % BLOCK)
        at = len(names) * _ENTRY.size
        for name in names:
            file = children[name]
            listing += _ENTRY.pack(numbers[file], at, _KINDS.index(stat.S_IFMT(file.mode)) + 1)
            at += len(name)
        listing += b"".join(names)
    return bytes(listing)


def _blocks(size: int) -> int:
    return -(-size // BLOCK)
