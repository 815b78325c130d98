"""gVisor's checkpoints in the store. It all blocks.

A checkpoint is a file of pages, which go into the memory volume, and a few small files, which go into the state blob.
Much of those is the same in all that descend from one boot. So they are compressed with a dictionary: the first
checkpoint's own, which is kept at the end of the memory volume.
"""

import os
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Annotated, Literal

import msgpack
import numpy as np
import zstandard
from pydantic import BaseModel, Field, TypeAdapter

from storage.concurrency import start_thread
from storage.errors import BrokenBlob
from storage.maps import Volume
from storage.sectors import SECTOR, Delta
from storage.store import BlobPin
from storage.volumes import Volumes
from vmm.gvisor import pages
from vmm.gvisor.pages import NO_PAGES, PageChanges, PageTable
from vmm.machine import PAGE, MachineError

PAGES = "pages.img"
MAX_STATE_BYTES = 2 << 30
"""Before compression. Each file that a guest has touched takes about a kilobyte."""

_MAX_DICTIONARY = 2 << 20
# gVisor numbers its objects anew each time, so short matches mislead. The quick level is for states of many MiB.
_THOROUGH = zstandard.ZstdCompressionParameters.from_level(6, window_log=22, search_log=5, min_match=7)
_QUICK = zstandard.ZstdCompressionParameters.from_level(1)
_FILES = TypeAdapter(dict[Annotated[str, Field(pattern=r"^[a-z_]{1,64}\.img$")], bytes])


class _StateBlob(BaseModel):
    format: Literal[1] = 1
    dictionary_bytes: int = Field(ge=1, le=_MAX_DICTIONARY)
    files: bytes
    slots: bytes


@dataclass(frozen=True)
class Checkpoint:
    """What storing a checkpoint's child takes, besides its file of pages."""

    table: PageTable = NO_PAGES
    dictionary: bytes = b""


@dataclass(frozen=True)
class Stored:
    checkpoint: Checkpoint
    memory: Volume
    state: str
    changed_bytes: int


def store(volumes: Volumes, pin: BlobPin, folder: Path, memory: Volume, parent: Path, before: Checkpoint) -> Stored:
    """Store the checkpoint in `folder` over the one in `parent`, which `memory` holds."""
    files = msgpack.packb({path.name: path.read_bytes() for path in sorted(folder.iterdir()) if path.name != PAGES})
    if len(files) > MAX_STATE_BYTES:
        raise MachineError(f"gVisor's record of the guest's files and processes is over {MAX_STATE_BYTES >> 30} GiB")
    if (size := (folder / PAGES).stat().st_size) > memory.size - _MAX_DICTIONARY:
        raise MachineError(f"the guest's processes and files take over the {memory.size >> 20} MiB that it has")
    dictionary = before.dictionary or files[:_MAX_DICTIONARY]
    compressing = start_thread(_compress, files, dictionary)
    with (folder / PAGES).open("rb") as later, (parent / PAGES).open("rb") as earlier:
        changes = PageChanges(earlier.fileno(), before.table, later.fileno(), size // PAGE)
        first = [] if before.dictionary else [_at_the_end(dictionary, memory)]
        memory, changed = volumes.write(pin, memory, chain(changes.deltas(), first))
    slots = np.diff(changes.table.slots, prepend=0).astype("<i4").tobytes()  # So a run compresses to nothing.
    state = _StateBlob(dictionary_bytes=len(dictionary), files=compressing.result(), slots=zstandard.compress(slots))
    return Stored(Checkpoint(changes.table, dictionary), memory, pin.put([msgpack.packb(state.model_dump())]), changed)


def load(volumes: Volumes, digest: str, memory: int, folder: Path) -> Checkpoint:
    """Fill a folder with a checkpoint, from its state blob and a file that holds its memory volume."""
    blob, room = volumes.store.read(digest), os.fstat(memory).st_size - _MAX_DICTIONARY
    try:
        state = _StateBlob.model_validate(msgpack.unpackb(blob))
        slots = np.cumsum(np.frombuffer(_decompress(state.slots, 4 * room // PAGE), "<i4"), dtype=np.int64)
        if slots.min() < 0 or slots.max() >= room // PAGE:
            raise ValueError("it names pages outside the guest's memory")
        dictionary = os.pread(memory, state.dictionary_bytes, room)
        files = _FILES.validate_python(msgpack.unpackb(_decompress(state.files, MAX_STATE_BYTES, dictionary)))
    except (ValueError, TypeError, zstandard.ZstdError, msgpack.UnpackException) as error:
        raise BrokenBlob(digest, "is not a gVisor checkpoint in a format that this version reads") from error
    volumes.store.space.require(len(slots) * PAGE, len(slots) * PAGE)
    for name, content in files.items():
        (folder / name).write_bytes(content)
    with (folder / PAGES).open("wb") as file:
        return Checkpoint(pages.gather(memory, slots, file), dictionary)


def _at_the_end(dictionary: bytes, memory: Volume) -> Delta:
    rows = np.frombuffer(dictionary + bytes(-len(dictionary) % SECTOR), np.uint8).reshape(-1, SECTOR)
    return Delta((memory.size - _MAX_DICTIONARY) // SECTOR + np.arange(len(rows)), rows)


def _raw(dictionary: bytes) -> zstandard.ZstdCompressionDict:
    return zstandard.ZstdCompressionDict(dictionary, zstandard.DICT_TYPE_RAWCONTENT)


def _compress(files: bytes, dictionary: bytes) -> bytes:
    settings = _THOROUGH if len(files) <= _MAX_DICTIONARY else _QUICK
    return zstandard.ZstdCompressor(dict_data=_raw(dictionary), compression_params=settings).compress(files)


def _decompress(frame: bytes, most: int, dictionary: bytes = b"") -> bytes:
    if not 0 < zstandard.frame_content_size(frame) <= most:
        raise ValueError("it is too large")
    return zstandard.ZstdDecompressor(_raw(dictionary) if dictionary else None).decompress(frame)
