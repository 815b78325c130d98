"""Blobs as one file: a zstd-compressed tar whose members are each named by their SHA-256."""

import errno
import hashlib
import itertools
import re
import shutil
import tarfile
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from graphlib import TopologicalSorter
from pathlib import Path
from typing import BinaryIO

import numpy as np
import zstandard

from storage.errors import BadFormat, NewerFormat
from storage.formats import map_pack
from storage.formats.lsmt import Layer, encode
from storage.maps import Volume
from storage.remote.sources import Replica
from storage.sectors import Delta, from_runs
from storage.store import BlobPin
from storage.volumes import Volumes

FORMAT = 1
"""Raised whenever an archive changes in a way that an older release would misread. Every member's name has it."""

_PREFIX = f"treesearch-{FORMAT}"
_MEMBER = re.compile(rf"{_PREFIX}/(blobs|notes)/([0-9a-f]{{64}})")
_AT_ONCE = 4 << 20
_MAX_MEMBERS = 10_000_000
_MAX_NOTE_BYTES = 2 << 30
_KEPT_FREE = 256 << 20


class ArchiveWriter:
    def __init__(self, stream: BinaryIO, volumes: Volumes) -> None:
        self._stream, self._volumes, self._store = stream, volumes, volumes.store
        self._written: set[str] = set()
        self._size = 0

    def add_note(self, frame: bytes) -> None:
        """A note may be far larger than its zstd frame, so it is only ever held as that."""
        digest, size = hashlib.sha256(), 0
        for piece in zstandard.ZstdDecompressor().read_to_iter(frame):
            digest.update(piece)
            size += len(piece)
        self._member("notes", digest.hexdigest(), size, zstandard.ZstdDecompressor().read_to_iter(frame))

    def add_blob(self, digest: str) -> None:
        self._add("blobs", self._store.read(digest))

    def add_volumes(self, volumes: Iterable[Volume]) -> dict[str, str]:
        """Add all that they need, and return the blobs that now go by another name.

        Part of a layer cannot be checked against the whole's digest. So it travels under its own, and the maps that
        lead to it change.
        """
        seen: dict[str, np.ndarray] = {}
        layers = {digest for volume in volumes for digest, _, _ in self._volumes.maps.get().walk(volume, seen)}
        names = {digest: name for digest in sorted(layers) if (name := self._add_layer(digest)) != digest}
        listed = {pack: seen.keys() & map_pack.parse(pack, self._store.read(pack))[0] for pack in seen}
        for pack in TopologicalSorter(listed).static_order():
            if (name := self._add("blobs", map_pack.relisted(pack, self._store.read(pack), names))) != pack:
                names[pack] = name
        return names

    def _add_layer(self, digest: str) -> str:
        def add(replica: Replica) -> str:
            if replica.content != digest:
                layer = Layer(replica.plain())
                sectors = from_runs(layer.starts, layer.ends)
                # Without the note that marks it as a part, it cannot be taken for the target of a link.
                return self._add("blobs", b"".join(encode(layer.size, Delta(sectors, layer.read(sectors)))))
            # Nothing goes into the stream until the copy has proved good.
            with tempfile.SpooledTemporaryFile(_AT_ONCE, dir=str(self._store.staging)) as file:
                for piece in replica.verified():
                    file.write(piece)
                size = file.tell()
                file.seek(0)
                self._member("blobs", digest, size, iter(lambda: file.read(_AT_ONCE), b""))
            return digest

        return self._store.use(digest, add)

    def _add(self, kind: str, data: bytes) -> str:
        self._member(kind, digest := hashlib.sha256(data).hexdigest(), len(data), [data])
        return digest

    def _member(self, kind: str, digest: str, size: int, parts: Iterable[bytes]) -> None:
        header = tarfile.TarInfo(f"{_PREFIX}/{kind}/{digest}")
        if header.name not in self._written:
            self._written.add(header.name)
            header.size, self._size = size, self._size + size
            self._store.space.require(self._size)
            for part in itertools.chain([header.tobuf(tarfile.GNU_FORMAT)], parts, [bytes(-size % tarfile.BLOCKSIZE)]):
                self._stream.write(part)


@contextmanager
def writing(path: Path, volumes: Volumes) -> Iterator[ArchiveWriter]:
    with zstandard.open(path, "wb") as stream:
        yield ArchiveWriter(stream, volumes)
        stream.write(bytes(2 * tarfile.BLOCKSIZE))


def read(path: Path, pin: BlobPin) -> list[bytes]:
    """Store the blobs of a file that anyone may have made, and return its notes, each as a zstd frame."""
    notes: list[bytes] = []
    note_bytes = 0
    try:
        with path.open("rb") as file, zstandard.ZstdDecompressor().stream_reader(file) as stream:
            for _ in range(_MAX_MEMBERS):
                if not any(block := b"".join(_exactly(stream, tarfile.BLOCKSIZE))):
                    return notes
                # Header by header: `tarfile` would read an extended one of any size into memory.
                header = tarfile.TarInfo.frombuf(block, "utf-8", "replace")
                if (version := re.match(r"treesearch-([0-9]+)/", header.name)) and int(version[1]) > FORMAT:
                    raise NewerFormat("the archive", int(version[1]))
                if not (named := _MEMBER.fullmatch(header.name)) or not header.isreg() or header.size < 0:
                    raise BadFormat(f"has the member {header.name!r}, which this release does not know")
                if named[1] == "notes":
                    if (note_bytes := note_bytes + header.size) > _MAX_NOTE_BYTES:
                        raise BadFormat(f"has more than {_MAX_NOTE_BYTES >> 30} GiB of records")
                    frame, digest = _note(stream, header.size)
                    notes.append(frame)
                elif header.size + _KEPT_FREE > shutil.disk_usage(pin.store.root).free:
                    raise OSError(errno.ENOSPC, "the archive does not fit")
                else:
                    digest = pin.put(_exactly(stream, header.size))
                if digest != named[2]:
                    raise BadFormat(f"is damaged: {header.name} does not match its name")
                stream.read(-header.size % tarfile.BLOCKSIZE)
    except (zstandard.ZstdError, tarfile.TarError) as error:
        raise BadFormat(f"is damaged, or of another kind ({error})") from error
    raise BadFormat(f"has more than {_MAX_MEMBERS} members")


def _note(stream: BinaryIO, size: int) -> tuple[bytes, str]:
    """Its frame and its digest."""
    frame, parts, digest = zstandard.ZstdCompressor(1).compressobj(size), [], hashlib.sha256()
    for piece in _exactly(stream, size):
        digest.update(piece)
        parts.append(frame.compress(piece))
    return b"".join([*parts, frame.flush()]), digest.hexdigest()


def _exactly(stream: BinaryIO, size: int) -> Iterator[bytes]:
    while size:
        if not (piece := stream.read(min(size, _AT_ONCE))):
            raise BadFormat("is cut short")
        size -= len(piece)
        yield piece
