"""A file whose space lets the database be opened, and a deletion commit, on a disk that is otherwise full."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from storage.space import allocated

_SIZE = 16 << 20
_LEFT_FREE = 2 << 20


class Reserve:
    def __init__(self, path: Path) -> None:
        self._path = path

    def keep(self) -> None:
        """On a disk that is still nearly full, keep what can be had: the next deletion needs some too."""
        with suppress(OSError), self._path.open("ab") as file:
            if (held := allocated(file.fileno())) < _SIZE:
                room = held + shutil.disk_usage(self._path).free
                os.posix_fallocate(file.fileno(), 0, min(_SIZE, max(room // 2, room - _LEFT_FREE)))

    def release(self, always: bool = False) -> None:
        if always or shutil.disk_usage(self._path.parent).free < _SIZE:
            with suppress(OSError):
                self._path.unlink()
