"""Reading this machine's files and folders as streams, for uploads and builds."""

import os
import posixpath
import stat
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from treesearch.dockerignore import DockerIgnore
from treesearch.errors import InvalidRequest, NotFound

_CHUNK = 1 << 20


def open_file(path: Path) -> IO[bytes]:
    try:
        return path.open("rb")
    except OSError as error:
        kind = NotFound if isinstance(error, FileNotFoundError) else InvalidRequest
        raise kind(f"cannot read {path}: {error.strerror}") from error


def read_chunks(file: IO[bytes]) -> Iterator[bytes]:
    while chunk := file.read(_CHUNK):
        yield chunk


def tar_chunks(folder: Path, ignored: DockerIgnore | None = None) -> Iterator[bytes]:
    """A tar of a folder's files, folders and links. No link is followed."""
    for name, status in walk(folder, "", ignored or DockerIgnore()):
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
            with open_file(folder / name) as file:
                yield member.tobuf()
                yield from read_chunks(file)
                if file.tell() != member.size:
                    raise InvalidRequest(f"{folder / name} changed while it was being read; try again")
            yield bytes(-member.size % tarfile.BLOCKSIZE)
    yield bytes(2 * tarfile.BLOCKSIZE)


def walk(root: Path, below: str, ignored: DockerIgnore) -> Iterator[tuple[str, os.stat_result]]:
    """What is not ignored, sorted, by its path from `root`."""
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
