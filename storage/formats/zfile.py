"""ZFile, overlaybd's seekable compression: independent blocks, then a table of their lengths.

A blob that the store has compressed is *named*: spare bytes of its header hold the SHA-256 of its plain form. No file
can hold its own hash, so it is never mistaken for a third-party layer, which goes by the hash of its ZFile.
"""

import struct
import threading
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import BinaryIO

import google_crc32c
import lz4.block
import zstandard

from storage.errors import BadFormat
from storage.formats.byte_source import ByteSource, require_range

_MAGIC = b"ZFile\0\1\0tuji.yyf@Alibaba"
_HEAD_SIZE = 512
_HEAD = struct.Struct("<24sIIQQQQI4xIB7xIB")
_HEADER, _DATA_FILE, _SEALED, _FINAL_HEADER, _DIGESTS = (1 << bit for bit in range(5))
_LZ4, _ZSTD = 1, 2
_BLOCK_SEED = 100007
_STRUCT_SIZE = 96
_LZ4_BLOCK = 32768
"""The largest that overlaybd's own reader copes with when a block does not compress."""
ZSTD_BLOCK = 16384
"""A small read decompresses a whole block. Twice this saves 2% more, and a quarter of it slows long reads."""
STORED_LEVEL = 3
"""Of zstd, in a store."""
_NAME_AT = 256
_NAMED = b"treesearch/1 sha256:"


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.zstd = zstandard.ZstdDecompressor()


_per_thread = _PerThread()


def crc(data: bytes, seed: int = 0) -> int:
    """CRC-32C without the usual inversions, as ZFile has it."""
    return int(google_crc32c.extend(seed ^ 0xFFFFFFFF, data)) ^ 0xFFFFFFFF


class ZFile:
    """The plain bytes inside a ZFile."""

    def __init__(self, source: ByteSource) -> None:
        import numpy as np  # The compressing process only writes, and this would be most of its start.

        head = source.read(0, _HEAD_SIZE)
        flags = _HEAD.unpack_from(head)[3]
        # Old writers left garbage in the other flags and in the checksum fields, so test single bits.
        if flags & _DIGESTS and head != _with_digest(head):
            raise BadFormat("has a damaged ZFile header")
        if not flags & _FINAL_HEADER:
            head = source.read(source.size - _HEAD_SIZE, _HEAD_SIZE)
        magic, _, _, flags, table_at, count, size, table_crc, block, codec, skip, checked = _HEAD.unpack_from(head)
        if magic != _MAGIC or not 0 < block <= 65536 or count != -(-size // block):
            raise BadFormat("has a damaged ZFile trailer")
        if codec not in (_LZ4, _ZSTD):
            raise BadFormat(f"uses compression method {codec}; only LZ4 and zstd are supported")
        table = source.read(table_at, 4 * count)
        if flags & _DIGESTS and crc(table) != table_crc:
            raise BadFormat("has a damaged ZFile jump table")
        self.size: int = size
        self.blocks: int = count
        self.checked = bool(checked)
        self.named = head.startswith(_NAMED, _NAME_AT)
        if self.named:  # We need no trailer, but a damaged one would otherwise pass every check.
            trailer = source.read(table_at + len(table), _HEAD_SIZE)
            if trailer != _with_digest(trailer):
                raise BadFormat("has a damaged ZFile trailer")
        self._source, self._block, self._codec = source, block, codec
        self._offsets = np.cumsum(np.concatenate(([_HEAD_SIZE + skip], np.frombuffer(table, "<u4"))), dtype=np.int64)

    def read(self, offset: int, length: int) -> bytes:
        require_range(self, offset, length)
        first, end = offset // self._block, -(-(offset + length) // self._block)
        bounds = self._offsets[first : end + 1].tolist()
        stored = self._source.read(bounds[0], bounds[-1] - bounds[0])
        plain = b"".join(
            self._decompress(first + i, stored[bounds[i] - bounds[0] : bounds[i + 1] - bounds[0]])
            for i in range(end - first)
        )
        return plain[offset % self._block :][:length]

    def _decompress(self, number: int, stored: bytes) -> bytes:
        if self.checked:
            stored, expected = stored[:-4], int.from_bytes(stored[-4:], "little")
            if crc(stored, _BLOCK_SEED) != expected:
                raise BadFormat(f"fails its checksum in ZFile block {number}")
        size = min(self._block, self.size - number * self._block)
        try:
            if self._codec == _LZ4:
                plain: bytes = lz4.block.decompress(stored, uncompressed_size=size)
            elif zstandard.frame_content_size(stored) > size:  # `decompress` would allocate whatever it claims.
                plain = b""
            else:
                plain = _per_thread.zstd.decompress(stored, size)
        except (lz4.block.LZ4BlockError, zstandard.ZstdError) as error:
            raise BadFormat(f"does not decompress in ZFile block {number}") from error
        if len(plain) != size:
            raise BadFormat(f"has the wrong length in ZFile block {number}")
        return plain


def is_zfile(head: bytes) -> bool:
    return head.startswith(_MAGIC)


def plain_size(head: bytes, name: str) -> int | None:
    """The size of the blob `name`, if this is the header of its compressed form."""
    if is_zfile(head) and head.startswith(_NAMED + name.encode(), _NAME_AT) and head == _with_digest(head):
        return int(_HEAD.unpack_from(head)[6])
    return None


def decompressed(source: ByteSource) -> ByteSource:
    """What a ZFile holds, or `source` itself if it is not one."""
    return ZFile(source) if is_zfile(source.read(0, len(_MAGIC))) else source


def write(file: BinaryIO, plain: Iterable[bytes], zstd_level: int | None = None, name: str = "") -> int:
    """Fill an empty file with a ZFile of those bytes, and return its size. Without a level of zstd it uses LZ4."""
    compress: Callable[[bytes], bytes]
    if zstd_level:
        codec, block_size, compress = _ZSTD, ZSTD_BLOCK, zstandard.ZstdCompressor(zstd_level).compress
    else:
        codec, block_size, compress = _LZ4, _LZ4_BLOCK, partial(lz4.block.compress, store_size=False)
    file.seek(_HEAD_SIZE)
    lengths, size = [], 0
    for block in _blocks(plain, block_size):
        stored = compress(block)
        lengths.append(file.write(stored + crc(stored, _BLOCK_SEED).to_bytes(4, "little")))
        size += len(block)
    table, table_at = struct.pack(f"<{len(lengths)}I", *lengths), file.tell()

    def head(flags: int) -> bytes:
        fields = flags | _DATA_FILE | _DIGESTS, table_at, len(lengths), size, crc(table), block_size, codec, 0, True
        known = _HEAD.pack(_MAGIC, _STRUCT_SIZE, 0, *fields).ljust(_NAME_AT, b"\0")
        return _with_digest((known + (_NAMED + name.encode() if name else b"")).ljust(_HEAD_SIZE, b"\0"))

    file.write(table + head(_SEALED))
    end = file.tell()
    file.seek(0)
    file.write(head(_HEADER | _FINAL_HEADER))
    return end


def _with_digest(head: bytes) -> bytes:
    return head[:28] + crc(head[:28] + bytes(4) + head[32:]).to_bytes(4, "little") + head[32:]


def _blocks(pieces: Iterable[bytes], size: int) -> Iterator[bytes]:
    rest = b""
    for piece in pieces:
        data = rest + piece
        whole = len(data) - len(data) % size
        yield from (data[at : at + size] for at in range(0, whole, size))
        rest = data[whole:]
    if rest:
        yield rest
