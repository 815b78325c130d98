"""Keeping one large piece of work from taking the last of a disk that many share."""

import errno
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

BLOCK = 4096
MODEST = 16 << 20
"""Work that takes no more than this is never the one to stop."""
HEADROOM = 64 << 20
"""What larger work leaves above the floor, so that others are still admitted after it."""


@dataclass
class DiskSpace:
    folder: Path
    floor: int = 0
    """The bytes that are kept free."""
    shrink_cache: Callable[[int], None] = lambda by: None
    """A cache without a limit grows until the disk is down to its floor, so it must give way to any work."""
    unsaved: int = 0
    """What capturing the running guests would store. If that is more than the floor, it is kept free instead."""

    def room(self) -> int:
        return shutil.disk_usage(self.folder).free - max(self.floor, self.unsaved)

    def require(self, taken: int, needed: int = HEADROOM) -> None:
        """Fail as a full disk would, if work that has `taken` that many bytes would not leave what is `needed`."""
        if taken > MODEST and (missing := needed - self.room()) > 0:
            self.shrink_cache(missing + HEADROOM)
            if self.room() < needed:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def allocated(file: Path | int) -> int:
    """What a sparse file takes."""
    return os.stat(file).st_blocks * 512


def on_disk(size: int) -> int:
    """What a file of that size takes."""
    return -(-size // BLOCK) * BLOCK


def is_disk_full(error: Exception) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
