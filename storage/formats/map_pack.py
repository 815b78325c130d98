"""A pack of a map's pages, and what their slots mean.

A slot is `blob << 32 | low`. In a file, `blob` counts from 1 in the pack's list of digests, and 0 is the pack itself.
`low` is a signed number. Above 0, it is a page of that pack. Otherwise the slot gives its whole range to that layer:
at 0 its sectors have the same numbers there, and below 0 they are displaced. A slot that is all 0 stands for zeros.
"""

import struct

import numpy as np
from numpy.typing import NDArray

from storage.errors import BrokenBlob
from storage.sectors import Numbers

FAN = 16
LOW_BITS = (1 << 32) - 1
REACH = 1 << 30
"""A displacement is less than this many sectors, either way."""

_PLAIN, _DISPLACED = b"tsmap/1\0", b"tsmap/2\0"
_HEAD = struct.Struct("<8sQ")


def is_page(slots: Numbers) -> NDArray[np.bool_]:
    return slots.astype(np.int32) > 0


def leaves(blobs: Numbers, displacements: Numbers) -> Numbers:
    """The slots that give a range to each layer."""
    low: Numbers = np.where(displacements, (displacements - REACH) & LOW_BITS, 0)
    return blobs << 32 | low


def displacements(slots: Numbers) -> Numbers:
    """For slots that are not pages, what to add to a sector's number to find it in their layer."""
    low = slots.astype(np.int32)
    return np.where(low, low + REACH, 0).astype(np.int64)


def encode(listed: list[str], rows: Numbers) -> bytes:
    """In the first version, which every release reads, unless a slot is displaced."""
    head = _HEAD.pack(_DISPLACED if _is_displaced(rows).any() else _PLAIN, len(listed))
    return head + bytes.fromhex("".join(listed)) + rows.astype("<i8").tobytes()


def parse(digest: str, pack: bytes) -> tuple[list[str], Numbers]:
    """The digests that it lists, and its pages."""
    if not pack.startswith((_PLAIN, _DISPLACED)) or len(pack) < _HEAD.size:
        raise BrokenBlob(digest, "is not a map in a format that this version reads")
    count = _HEAD.unpack_from(pack)[1]
    pages_at = _HEAD.size + 32 * count
    if pages_at >= len(pack) or (len(pack) - pages_at) % (8 * FAN):
        raise BrokenBlob(digest, "is a map that is cut short")
    rows = np.frombuffer(pack, "<i8", offset=pages_at).reshape(-1, FAN)
    if rows.min() < 0 or rows.max() >> 32 > count:
        raise BrokenBlob(digest, "is a map that names a blob outside its list")
    if len(displaced := rows[_is_displaced(rows)]) and (pack.startswith(_PLAIN) or not displaced.min() >> 32):
        raise BrokenBlob(digest, "is a map that has a displacement where there can be none")
    return [pack[at : at + 32].hex() for at in range(_HEAD.size, pages_at, 32)], rows


def relisted(digest: str, pack: bytes, names: dict[str, str]) -> bytes:
    """A pack, with other names for some of the blobs that it lists."""
    listed, rows = parse(digest, pack)
    return encode([names.get(name, name) for name in listed], rows)


def _is_displaced(slots: Numbers) -> NDArray[np.bool_]:
    return slots.astype(np.int32) < 0
