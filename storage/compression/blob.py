"""Compressing one blob."""

from pathlib import Path

import zstandard

from storage.errors import BadFormat
from storage.formats import zfile
from storage.formats.byte_source import File, verified
from storage.space import on_disk

_KEEP_BELOW = 0.9
"""The share of its room on disk that a blob must come under, for its slower reads to be worth it."""
_SAMPLES = 32


def compress(name: str, source: int, target: int) -> bool:
    """Write the blob that is open as `source` into the empty file `target`. Returns whether to keep that.

    A damaged blob stays as it is, for `check` to report.
    """
    plain = File(Path(f"/proc/self/fd/{source}"))
    try:
        if _looks_random(plain):
            return False
        with open(target, "wb", closefd=False) as file:
            size = zfile.write(file, verified(plain, name), zfile.STORED_LEVEL, name)
    except BadFormat:
        return False
    return on_disk(size) < on_disk(plain.size) * _KEEP_BELOW


def _looks_random(plain: File) -> bool:
    """Judged by a few blocks, if it has many."""
    if (stride := plain.size // _SAMPLES) < 4 * zfile.ZSTD_BLOCK:
        return False
    blocks = [plain.read(number * stride + stride // 2, zfile.ZSTD_BLOCK) for number in range(_SAMPLES)]
    return all(len(zstandard.compress(block, 1)) > len(block) * _KEEP_BELOW for block in blocks)
