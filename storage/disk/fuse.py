"""Serves disks to Firecracker, which can only open files, as the files of one FUSE mount."""

import errno
import os
import stat
import threading
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import mfusepy

from storage.disk.overlay import Overlay
from storage.errors import StorageError


class _Files(mfusepy.Operations):  # type: ignore[misc]
    use_ns = True

    def __init__(self, disks: dict[str, Overlay]) -> None:
        self._disks = disks
        self.mounted: Future[None] = Future()

    def init(self, path: str) -> None:
        self.mounted.set_result(None)

    def getattr(self, path: str, fh: int | None = None) -> dict[str, Any]:
        if path == "/":
            return {"st_mode": stat.S_IFDIR | 0o711, "st_nlink": 2}
        return {"st_mode": stat.S_IFREG | 0o600, "st_nlink": 1, "st_size": self._disk(path).size}

    def read(self, path: str, size: int, offset: int, fh: int) -> bytes:
        return self._disk(path).read(offset, size)

    def write(self, path: str, data: bytes, offset: int, fh: int) -> int:
        self._disk(path).write(offset, data)
        return len(data)

    def _disk(self, path: str) -> Overlay:
        if disk := self._disks.get(path[1:]):
            return disk
        raise mfusepy.FuseOSError(errno.ENOENT)


def mount(folder: Path, disks: dict[str, Overlay]) -> None:
    """Show `disks` in `folder` until it is unmounted, or this process ends."""
    files = _Files(disks)

    def serve() -> None:
        try:
            # The kernel must cache nothing: a disk's contents change when it is attached.
            options = {"foreground": True, "direct_io": True, "auto_unmount": True, "fsname": "treesearch"}
            # Root's monitors run as other users. The private folder above this one keeps everyone else out.
            mfusepy.FUSE(files, str(folder), allow_other=not os.geteuid(), **options)
        except RuntimeError:
            files.mounted.set_exception(StorageError("cannot mount FUSE; install fuse3 and allow access to /dev/fuse"))

    folder.mkdir(exist_ok=True)
    threading.Thread(target=serve, daemon=True).start()
    files.mounted.result()
