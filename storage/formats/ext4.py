"""Reads the files of an ext2, ext3 or ext4 image, without extended attributes.

A guest chose the bytes, so nothing is trusted: each read stays on the disk, and all of them together stay within the
disk's size, however the blocks refer to each other.
"""

import stat
import struct
from collections.abc import Callable, Iterator
from functools import partial

from storage.formats.inodes import Inode, Pieces

MAX_NAMES = 2_000_000

_MAGIC, _EXTENT_MAGIC, _ROOT = 0xEF53, 0xF30A, 2
_NEEDS_RECOVERY, _META_BG, _64BIT = 0x4, 0x10, 0x80
_HARMLESS = 0x2 | 0x40 | 0x100 | 0x200 | 0x400 | 0x2000 | 0x4000
"""filetype, extent, mmp, flex_bg, ea_inode, metadata_csum_seed and large_dir."""
_FEATURE_NAMES = {0x8000: "inline_data", 0x10000: "encrypt", 0x20000: "casefold"}
_SPARSE_SUPER, _SPARSE_SUPER2 = 0x1, 0x200
_HAS_EXTENTS = 0x80000
_LONGEST_EXTENT, _DEEPEST_TREE, _DIRECT_BLOCKS = 32768, 5, 12
_PIECE = 1 << 20
_MAX_RECORDS = 50_000_000
_KINDS = {stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK, stat.S_IFIFO, stat.S_IFSOCK, stat.S_IFCHR, stat.S_IFBLK}

_Run = tuple[int, int, int]
"""A block of the file, the block of the disk that holds it, and how many follow likewise."""


class Unreadable(Exception):
    """The image is damaged, or beyond this reader. The message completes "the disk ..."."""


def read_tree(read: Callable[[int, int], bytes], size: int) -> Inode:
    """The root folder of a disk of `size` bytes. `read(offset, length)` is called again for each file's content."""
    disk = _Ext4Image(read, size)
    root = disk.file(_ROOT)
    if root.children is None:
        raise Unreadable("has a root that is not a folder")
    files, pending, names = {_ROOT: root}, [root], 0
    while pending:
        folder = pending.pop()
        folder.children = {}
        for name, number in disk.entries(folder):
            if (names := names + 1) > MAX_NAMES:
                raise Unreadable(f"holds more than {MAX_NAMES:,} files")
            if number not in files:
                files[number] = disk.file(number)
                if files[number].children is not None:
                    pending.append(files[number])
            elif files[number].children is not None:
                raise Unreadable(f"has two names for the folder {name!r}")
            folder.children.setdefault(name, files[number])
    return root


class _Ext4Image:
    def __init__(self, read: Callable[[int, int], bytes], size: int) -> None:
        self._source, self._size, self._unclaimed = read, size, size
        self._records = 0
        header = self._read(1024, 1024)
        self._inodes, self._first_block, shift, self._group_blocks, self._group_inodes = struct.unpack_from(
            "<I16xII4xI4xI", header
        )
        magic, revision, inode_size, compatible, features, read_only = struct.unpack_from("<56xH18xI8xH2xIII", header)
        descriptor_size, first_meta_group, *backups = struct.unpack_from("<254xH4xI324xII", header)
        if magic != _MAGIC:
            raise Unreadable("is not ext4")
        if features & _NEEDS_RECOVERY:
            raise Unreadable("was not unmounted cleanly")
        if unknown := features & ~(_HARMLESS | _META_BG | _64BIT):
            raise Unreadable(f"uses ext4's feature {_FEATURE_NAMES.get(unknown & -unknown, hex(unknown))}")
        self._inode_size = inode_size if revision else 128
        self._descriptor_size = descriptor_size if features & _64BIT else 32
        sizes_fit = shift <= 2 and 128 <= self._inode_size <= 4096 and 32 <= self._descriptor_size <= 1024
        if not (sizes_fit and self._group_inodes):
            raise Unreadable("has a damaged superblock")
        self._block = 1024 << shift
        self._first_meta_group = first_meta_group if features & _META_BG else None
        self._backups: set[int] | None = None
        """The groups that begin with a copy of the superblock, unless all do."""
        if compatible & _SPARSE_SUPER2:
            self._backups = {0, *backups}
        elif read_only & _SPARSE_SUPER:
            self._backups = {0, *(base**power for base in (3, 5, 7) for power in range(21))}

    def file(self, number: int) -> Inode:
        inode = self._inode(number)
        mode, uid, size, seconds, gid, flags, table, size_high, uid_high, gid_high = struct.unpack_from(
            "<HHI8xi4xH6xI4x60s8xI8xHH", inode
        )
        if (kind := stat.S_IFMT(mode)) not in _KINDS:
            raise Unreadable(f"has a damaged inode, number {number}")
        extra_size, extra_time = struct.unpack_from("<H6xI", inode.ljust(140, b"\0"), 128)
        extra_time *= extra_size >= 12
        mtime_ns = (seconds + ((extra_time & 3) << 32)) * 10**9 + (extra_time >> 2)
        file = Inode(mode, uid_high << 16 | uid, gid_high << 16 | gid, mtime_ns)
        if kind in (stat.S_IFCHR, stat.S_IFBLK):
            old, new = struct.unpack_from("<II", table)
            file.device = old & 0xFFFF or new
        elif kind == stat.S_IFLNK and size < len(table):
            file.size, file.content = size, lambda: [(0, table[:size])]
        elif kind in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK):
            file.size = size_high << 32 | size
            file.content = partial(self._pieces, table, bool(flags & _HAS_EXTENTS), file.size)
            file.children = {} if kind == stat.S_IFDIR else None
        return file

    def entries(self, folder: Inode) -> Iterator[tuple[bytes, int]]:
        """An index and a checksum look like unused entries, so a plain pass finds every name."""
        for _, data in folder.content():
            at = 0
            while at + 8 <= len(data):
                self._count(1)
                number, length, name_length = struct.unpack_from("<IHB", data, at)
                name = data[at + 8 : at + 8 + name_length]
                if length < 8 or (number and (not name or b"/" in name or b"\0" in name or length < 8 + name_length)):
                    raise Unreadable("has a damaged folder")
                if number and name not in (b".", b".."):
                    yield name, number
                at += length

    def _inode(self, number: int) -> bytes:
        if number > self._inodes:
            raise Unreadable(f"names inode {number}, and has only {self._inodes}")
        group, index = divmod(number - 1, self._group_inodes)
        per_block = self._block // self._descriptor_size
        meta_group, slot = divmod(group, per_block)
        if self._first_meta_group is None or meta_group < self._first_meta_group or not meta_group:
            block = 1024 // self._block + 1 + meta_group
        else:
            first = group - slot
            block = self._first_block + first * self._group_blocks + (self._backups is None or first in self._backups)
        descriptor = self._read(block * self._block + slot * self._descriptor_size, self._descriptor_size)
        low, high = struct.unpack_from("<8xI28xI", descriptor.ljust(64, b"\0"))
        return self._read((high << 32 | low) * self._block + index * self._inode_size, self._inode_size)

    def _pieces(self, table: bytes, has_extents: bool, size: int) -> Pieces:
        for first, block, count in self._extents(table) if has_extents else self._block_map(table):
            self._claim(count)
            start, end = first * self._block, min((first + count) * self._block, size)
            for at in range(start, end, _PIECE):
                yield at, self._read(block * self._block + at - start, min(_PIECE, end - at))

    def _extents(self, node: bytes, above: int = _DEEPEST_TREE + 1) -> Iterator[_Run]:
        magic, count, depth = struct.unpack_from("<HH2xH", node)
        if magic != _EXTENT_MAGIC or depth >= above or 12 * (count + 1) > len(node):
            raise Unreadable("has a damaged extent tree")
        self._count(count)
        for at in range(12, 12 * (count + 1), 12):
            if depth:
                low, high = struct.unpack_from("<4xIH", node, at)
                yield from self._extents(self._table(high << 32 | low), depth)
            else:
                first, length, high, low = struct.unpack_from("<IHHI", node, at)
                if length <= _LONGEST_EXTENT:  # A longer one is reserved, and reads as zeros.
                    yield first, high << 32 | low, length

    def _block_map(self, table: bytes) -> Iterator[_Run]:
        """How files were laid out before extents: twelve blocks, then three tables, each a level deeper."""
        first = 0
        for index, (block,) in enumerate(struct.iter_unpack("<I", table)):
            depth = max(0, index - _DIRECT_BLOCKS + 1)
            yield from self._indirect(first, block, depth)
            first += (self._block // 4) ** depth

    def _indirect(self, first: int, block: int, depth: int) -> Iterator[_Run]:
        if block and not depth:
            yield first, block, 1
        elif block:
            self._count(self._block // 4)
            for index, (below,) in enumerate(struct.iter_unpack("<I", self._table(block))):
                if below:
                    yield from self._indirect(first + index * (self._block // 4) ** (depth - 1), below, depth - 1)

    def _table(self, block: int) -> bytes:
        self._claim(1)
        return self._read(block * self._block, self._block)

    def _claim(self, blocks: int) -> None:
        self._unclaimed -= blocks * self._block
        if self._unclaimed < 0:
            raise Unreadable("has files that use more blocks than there are")

    def _count(self, records: int) -> None:
        """Records that lead nowhere claim no blocks, and still take time."""
        self._records += records
        if self._records > _MAX_RECORDS:
            raise Unreadable(f"has more than {_MAX_RECORDS:,} extents and entries")

    def _read(self, offset: int, length: int) -> bytes:
        if offset + length > self._size:
            raise Unreadable("refers to a block past its end")
        return self._source(offset, length)
