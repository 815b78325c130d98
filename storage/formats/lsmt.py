"""overlaybd's LSMT layer: header, data, index, trailer.

Our layers also carry a table of chunk hashes between the index and the trailer, where the format allows spare bytes.
"""

import struct
from collections.abc import Iterator

import numpy as np
from xxhash import xxh3_128_digest, xxh3_128_hexdigest

from storage.errors import BadFormat
from storage.formats.byte_source import ByteSource, untar
from storage.formats.zfile import ZSTD_BLOCK, ZFile, decompressed
from storage.sectors import BATCH, SECTOR, Delta, Numbers, Rows, nonzero, spans

Parts = list[bytes | memoryview]

_MAGIC = b"LSMT\0\1\2\0" + bytes.fromhex("657e63d29444084ca2d2c8ec4fcfae8a")
_HEAD_SIZE = 4096
_HEAD = struct.Struct("<24sIIQQQ37s37s2xBB256s")
_HEADER, _DATA_FILE, _SEALED = 1, 2, 4
# Nil UUIDs keep equal deltas byte for byte equal, whatever they were written over.
_NIL = b"00000000-0000-0000-0000-000000000000"
_FIRST_DATA = _HEAD_SIZE // SECTOR
_PADDING = (1 << 50) - 1
_LONGEST = 16376
_MAX_ENTRIES = 1_000_000
_ENTRY_SIZE = 16

_OURS = b"treesearch/1 "
_CHUNK = 65536
_HASH_SIZE = 16


def encode(size: int, delta: Delta, note: str = "") -> Parts:
    """The file, in pieces, that holds `delta` for a volume of `size` bytes. Zero sectors take no room."""
    stored = nonzero(delta.data)
    data = (delta.data if stored.all() else delta.data[stored]).reshape(-1).data
    index = _index(delta.sectors, stored)
    hashes = b"".join(xxh3_128_digest(data[at : at + _CHUNK]) for at in range(0, len(data), _CHUNK))
    header = _head(_HEADER, 0, 0, size, _OURS + note.encode())
    trailer = _trailer(header, index + hashes, _HEAD_SIZE + len(data), len(index) // _ENTRY_SIZE, size)
    return [header, data, index + hashes + trailer]


def squashed(size: int, deltas: Iterator[Delta]) -> Iterator[bytes]:
    """One layer for other readers, in pieces. It takes ascending deltas until they end or its index is full."""
    yield _head(_HEADER, 0, 0, size, b"")
    index, position = bytearray(), _FIRST_DATA
    for sectors, data in deltas:
        index += _index(sectors, np.ones(len(sectors), bool), position)
        position += len(sectors)
        yield data.tobytes()
        if len(index) // _ENTRY_SIZE + BATCH > _MAX_ENTRIES:
            break
    yield bytes(index) + _head(0, position * SECTOR, len(index) // _ENTRY_SIZE, size, b"")


def _index(sectors: Numbers, stored: np.ndarray, position: int = _FIRST_DATA) -> bytes:
    opens = np.ones(len(sectors), bool)
    opens[1:] = (sectors[1:] != sectors[:-1] + 1) | (stored[1:] != stored[:-1]) | (sectors[1:] % _LONGEST == 0)
    first = np.flatnonzero(opens)
    lengths = np.diff(first, append=len(sectors))
    used = lengths * stored[first]
    entries = np.empty((len(first), 2), "<u8")
    entries[:, 0] = sectors[first].astype(np.uint64) | lengths.astype(np.uint64) << 50
    entries[:, 1] = position + np.cumsum(used) - used | (~stored[first]).astype(np.int64) << 55
    return entries.tobytes()


def _head(flags: int, index_at: int, entries: int, size: int, text: bytes) -> bytes:
    head = _HEAD.pack(_MAGIC, _HEAD.size, flags | _DATA_FILE | _SEALED, index_at, entries, size, _NIL, _NIL, 1, 1, text)
    return head.ljust(_HEAD_SIZE, b"\0")


def _trailer(header: bytes, tables: bytes, index_at: int, entries: int, size: int) -> bytes:
    """Its text is a hash of all that the chunk hashes leave out."""
    seal = xxh3_128_hexdigest(header + tables + struct.pack("<QQQ", index_at, entries, size))
    return _head(0, index_at, entries, size, _OURS + seal.encode())


class Layer:
    """A sealed layer, ours or third-party, in any of its wrappers."""

    def __init__(self, source: ByteSource) -> None:
        self.plain = plain = decompressed(untar(source))
        header, trailer = plain.read(0, _HEAD_SIZE), plain.read(plain.size - _HEAD_SIZE, _HEAD_SIZE)
        magic, _, flags, *_, header_text = _HEAD.unpack_from(header)
        if magic != _MAGIC or flags & (_HEADER | _DATA_FILE) != _HEADER | _DATA_FILE:
            raise BadFormat("is not an overlaybd layer")
        magic, _, flags, index_at, entries, size, *_, trailer_text = _HEAD.unpack_from(trailer)
        if magic != _MAGIC or flags & (_HEADER | _DATA_FILE | _SEALED) != _DATA_FILE | _SEALED:
            raise BadFormat("is cut short or was never sealed")
        if entries > _MAX_ENTRIES or index_at < _HEAD_SIZE:
            raise BadFormat("has a damaged trailer")
        self.size: int = size
        self.index_at: int = index_at
        self.data_size: int = index_at - _HEAD_SIZE
        self.entries: int = entries
        self.hashed: bool = header_text.startswith(_OURS) or trailer_text.startswith(_OURS)
        chunks = -(-self.data_size // _CHUNK) if self.hashed else 0
        tables = plain.read(index_at, entries * _ENTRY_SIZE + chunks * _HASH_SIZE)
        if self.hashed and trailer != _trailer(header, tables, index_at, entries, size):
            raise BadFormat("has a damaged index")
        self._hashes = tables[entries * _ENTRY_SIZE :]
        self._first, self._chunk = _FIRST_DATA, _CHUNK
        if isinstance(plain, ZFile) and plain.named and plain.checked:
            # It was verified as it was compressed, and each block has a CRC. So a read takes only the blocks it needs.
            self._first, self._chunk, self._hashes = 0, ZSTD_BLOCK, b""
        self._load_index(np.frombuffer(tables, "<u8", 2 * entries).reshape(-1, 2))

    def _load_index(self, words: np.ndarray) -> None:
        words = words[words[:, 0] & _PADDING != _PADDING]
        self.starts: Numbers = (words[:, 0] & _PADDING).astype(np.int64)
        self.ends: Numbers = self.starts + (words[:, 0] >> 50).astype(np.int64)
        self.zeroed = (words[:, 1] >> 55 & 1).astype(bool)
        self._positions = (words[:, 1] & (1 << 55) - 1).astype(np.int64)
        data_ends = self._positions + self.ends - self.starts
        outside = (self._positions < _FIRST_DATA) | (data_ends > self.index_at // SECTOR)
        if (self.starts[1:] < self.ends[:-1]).any() or (outside & ~self.zeroed).any():
            raise BadFormat("has index entries that overlap or point outside it")

    def holds(self, sectors: Numbers) -> np.ndarray:
        """For each sector, whether the index has an entry for it."""
        return np.searchsorted(self.starts, sectors, "right") > np.searchsorted(self.ends, sectors, "right")

    def read(self, sectors: Numbers) -> Rows:
        if not self.holds(sectors).all():
            raise BadFormat("lacks sectors that a map expects in it")
        entry = np.searchsorted(self.ends, sectors, "right")
        stored = ~self.zeroed[entry]
        positions = (self._positions[entry] + sectors - self.starts[entry] - self._first)[stored]
        chunk, within = np.divmod(positions, self._chunk // SECTOR)
        chunks, rank = np.unique(chunk, return_inverse=True)
        found = b"".join(self._chunks(start, at.stop - at.start) for start, at in spans(chunks))
        rows: Rows = np.frombuffer(found, np.uint8).reshape(-1, SECTOR)[rank * (self._chunk // SECTOR) + within]
        if len(rows) == len(sectors):
            return rows
        data = np.zeros((len(sectors), SECTOR), np.uint8)
        data[stored] = rows
        return data

    def _chunks(self, first: int, count: int) -> bytes:
        """Checked at every read, not only the first: the hash costs less than the read does."""
        start = self._first * SECTOR + first * self._chunk
        length = min(count * self._chunk, self.index_at // SECTOR * SECTOR - start)
        data = self.plain.read(start, length)
        if self._hashes:
            view = memoryview(data)
            hashes = b"".join(xxh3_128_digest(view[at : at + _CHUNK]) for at in range(0, length, _CHUNK))
            if hashes != self._hashes[first * _HASH_SIZE : (first + count) * _HASH_SIZE]:
                raise BadFormat("is damaged: its data does not match its chunk hashes")
        return data
