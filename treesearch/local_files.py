"""Reading this machine's files and folders as streams, for uploads and builds."""

import os
import posixpath
import stat
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from treesearch.dockerignore import Ignored
from treesearch.errors import InvalidRequest, NotFound

_PIECE = 1 << 20


def opened(path: Path) -> IO[bytes]:
    try:
        return path.open("rb")
    except OSError as error:
        kind = NotFound if isinstance(error, FileNotFoundError) else InvalidRequest
        raise kind(f"cannot read {path}: {error.strerror}") from error


def pieces(file: IO[bytes]) -> Iterator[bytes]:
    while piece := file.read(_PIECE):
        yield piece


def packed(folder: Path, ignored: Ignored | None = None) -> Iterator[bytes]:
    """A tar of a folder's files, folders and links. No link is followed."""
    for name, status in walk(folder, "", ignored or Ignored()):
        member = tarfile.TarInfo(name)
        member.mode, member.mtime = stat.S_IMODE(status.st_mode), int(status.st_mtime)
        if stat.S_ISDIR(status.st_mode):
            member.type = tarfile.DIRTYPE
            yield member.tobuf()
        elif stat.S_ISLNK(status.st_mode):
            member.type, member.linkname = tarfile.SYMTYPE, os.readlink(folder / name)
            yield member.tobuf()
        elif stat.S_ISREG(status.st_mode):
            member.size = status.st_size
            with opened(folder / name) as file:
                yield member.tobuf()
                yield from pieces(file)
                if file.tell() != member.size:
                    raise InvalidRequest(f"{folder / name} changed while it was being read; try again")
            yield bytes(-member.size % tarfile.BLOCKSIZE)
    yield bytes(2 * tarfile.BLOCKSIZE)


def walk(root: Path, below: str, ignored: Ignored) -> Iterator[tuple[str, os.stat_result]]:
    try:
        entries = sorted(os.scandir(root / below), key=lambda entry: entry.name)
    except OSError as error:
        if below not in ignored:
            raise InvalidRequest(f"cannot read {root / below}: {error.strerror}") from error
        return
    for entry in entries:
        if kept := (name := posixpath.join(below, entry.name)) not in ignored:
            yield name, entry.stat(follow_symlinks=False)
        if entry.is_dir(follow_symlinks=False) and (kept or ignored.has_exceptions):
            yield from walk(root, name, ignored)
