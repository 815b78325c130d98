"""Reading around the holes of a sparse file, and writing into a file where it is."""

import errno
import os

from envd.guest import defaults
from envd.guest.accounts import ROOT
from envd.guest.files import require_regular
from envd.guest.operations import operation

_MAX_EXTENTS = 100_000


@operation("extents")
def extents(path: str) -> list[tuple[int, int]]:
    """The start and end of each part that is no hole. If there are too many, the last takes in all the rest."""
    size, found, end = require_regular(path).st_size, list[tuple[int, int]](), 0
    with open(path, "rb", 0) as file:
        while end < size:
            try:
                start = file.seek(end, os.SEEK_DATA)
            except OSError as error:
                if error.errno == errno.ENXIO:
                    break
                raise
            end = file.seek(start, os.SEEK_HOLE) if len(found) < _MAX_EXTENTS else size
            found.append((start, end))
    return found


@operation("fill")
def fill(path: str, offset: int, data: bytes, mode: int | None = None) -> None:
    """Write as root to a file that exists, which then ends where `data` does. Unlike `write`, this keeps its inode."""
    require_regular(path := defaults.resolve(path, ROOT))
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(data)
        file.truncate()
    if mode is not None:
        os.chmod(path, mode)
