"""Tar archives, however they are compressed."""

import bz2
import gzip
import io
import lzma
import posixpath
import tarfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

import zstandard

from storage.oci.errors import ImageError

CHUNK = 1 << 20
MAX_UNPACKED = 256 << 30
MAX_MEMBERS = 5_000_000

_DECOMPRESSORS: dict[bytes, Any] = {
    b"\x1f\x8b\x08": gzip.open,
    b"\x28\xb5\x2f\xfd": lambda file: zstandard.ZstdDecompressor().stream_reader(file, read_across_frames=True),
    b"\xfd7zXZ\x00": lzma.open,
    **{b"BZh%d1AY&SY" % level: bz2.open for level in range(1, 10)},
}


class LenientTar(tarfile.TarFile):
    """A plain tar, read as Docker reads one: it may end with its last file's data, but not in a file or a header."""

    def next(self) -> tarfile.TarInfo | None:
        file: Any = self.fileobj
        try:
            member = super().next()
        except tarfile.ReadError:
            last = self.members[-1:]  # type: ignore[attr-defined]
            if last and last[0].offset_data + last[0].size <= file.seek(0, io.SEEK_END) < self.offset:
                return None
            raise
        if not member:  # Python takes a header that it cannot read for the end.
            file.seek(self.offset)
            if file.read(tarfile.BLOCKSIZE).strip(b"\0"):
                raise tarfile.ReadError("a header is damaged or cut short")
        return member


@contextmanager
def reading(what: str) -> Iterator[None]:
    try:
        yield
    except (tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, zstandard.ZstdError, OSError) as error:
        if isinstance(error, OSError) and error.errno:
            raise
        raise ImageError(f"{what} is not a whole tar archive ({error})") from error


def is_compressed(head: bytes) -> bool:
    return head.startswith(tuple(_DECOMPRESSORS))


def decompressed(file: IO[bytes], at_once: int = CHUNK) -> Iterator[bytes]:
    """The format is told by content, since media types and file names often lie."""
    head, size = file.read(16), 0
    file.seek(-len(head), io.SEEK_CUR)
    stream = next((opener(file) for magic, opener in _DECOMPRESSORS.items() if head.startswith(magic)), file)
    while chunk := stream.read(at_once):
        if (size := size + len(chunk)) > MAX_UNPACKED:
            raise ImageError(f"an archive may unpack to at most {MAX_UNPACKED >> 20} MiB")
        yield chunk


def begins_as_tar(file: IO[bytes]) -> bool:
    """Only the first header is read, so an archive that is cut short is not taken for an ordinary file."""
    with suppress(ImageError), reading("it"):
        tarfile.TarInfo.frombuf(next(decompressed(file, at_once=tarfile.BLOCKSIZE), b""), "utf-8", "replace")
        return True
    return False


def members(archive: tarfile.TarFile) -> Iterator[tarfile.TarInfo]:
    for count, member in enumerate(archive):
        if count == MAX_MEMBERS:
            raise ImageError(f"an archive may hold at most {MAX_MEMBERS} members")
        yield member


def rooted(name: str, workdir: str | None = None) -> str:
    """An absolute path with no `..` left in it: what would climb out stays at the root, as Docker has it."""
    return posixpath.normpath("/" + posixpath.join(workdir or "/", name).lstrip("/"))
