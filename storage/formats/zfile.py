"""ZFile, overlaybd's seekable compression: independent blocks, then a table of their lengths."""

import struct
from collections.abc import Iterable, Iterator
from typing import BinaryIO

import google_crc32c
import lz4.block
import numpy as np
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
_BLOCK = 32768
"""The largest that overlaybd's own reader copes with when a block does not compress."""


def crc(data: bytes, seed: int = 0) -> int:
    """CRC-32C without the usual inversions, as ZFile has it."""
    return int(google_crc32c.extend(seed ^ 0xFFFFFFFF, data)) ^ 0xFFFFFFFF


class ZFile:
    """The plain bytes inside a ZFile."""

    def __init__(self, source: ByteSource) -> None:
        head = source.read(0, _HEAD_SIZE)
        digest, flags = _HEAD.unpack_from(head)[2:4]
        # Old writers left garbage in the other flags and in the checksum fields, so test single bits.
        if flags & _DIGESTS and digest != crc(head[:28] + bytes(4) + head[32:]):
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
            else:  # A stream, because one call would trust the size that the frame claims.
                plain = zstandard.ZstdDecompressor().stream_reader(stored).read(size + 1)
        except (lz4.block.LZ4BlockError, zstandard.ZstdError) as error:
            raise BadFormat(f"does not decompress in ZFile block {number}") from error
        if len(plain) != size:
            raise BadFormat(f"has the wrong length in ZFile block {number}")
        return plain


def decompressed(source: ByteSource) -> ByteSource:
    """What a ZFile holds, or `source` itself if it is not one."""
    return ZFile(source) if source.read(0, len(_MAGIC)) == _MAGIC else source


def write(file: BinaryIO, plain: Iterable[bytes]) -> int:
    """Fill an empty file with a ZFile of those bytes, and return its size."""
    file.seek(_HEAD_SIZE)
    lengths, size = [], 0
    for block in _blocks(plain):
        stored = lz4.block.compress(block, store_size=False)
        lengths.append(file.write(stored + crc(stored, _BLOCK_SEED).to_bytes(4, "little")))
        size += len(block)
    table, table_at = np.array(lengths, "<u4").tobytes(), file.tell()

    def head(flags: int) -> bytes:
        fields = flags | _DATA_FILE | _DIGESTS, table_at, len(lengths), size, crc(table), _BLOCK, _LZ4, 0, True
        blank = _HEAD.pack(_MAGIC, _STRUCT_SIZE, 0, *fields).ljust(_HEAD_SIZE, b"\0")
        return blank[:28] + crc(blank).to_bytes(4, "little") + blank[32:]

    file.write(table + head(_SEALED))
    end = file.tell()
    file.seek(0)
    file.write(head(_HEADER | _FINAL_HEADER))
    return end


def _blocks(pieces: Iterable[bytes]) -> Iterator[bytes]:
    rest = b""
    for piece in pieces:
        data = rest + piece
        whole = len(data) - len(data) % _BLOCK
        yield from (data[at : at + _BLOCK] for at in range(0, whole, _BLOCK))
        rest = data[whole:]
    if rest:
        yield rest
