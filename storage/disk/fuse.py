"""Serves disks to Firecracker, which can only open files, as the files of one FUSE mount."""

import errno
import os
import stat
import threading
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import mfusepy

from storage.disk import mounts
from storage.disk.overlay import Overlay
from storage.errors import StorageError


class _Files(mfusepy.Operations):  # type: ignore[misc]
    use_ns = True

    def __init__(self, disks: dict[str, Overlay]) -> None:
        self._disks = disks
        self.mounted: Future[bool] = Future()
        self.unmounter: object = None

    def init(self, path: str) -> None:
        self.mounted.set_result(True)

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
    folder.mkdir(exist_ok=True)
    if _serve(folder, disks) or (os.geteuid() and _serve(mounts.fallback_folder(folder), disks)):
        return
    mounts.unmount(folder)
    raise StorageError(f"cannot mount FUSE: {mounts.why_refused(folder)}")


def _serve(folder: Path, disks: dict[str, Overlay]) -> bool:
    """Whether the mount was made."""
    files, root = _Files(disks), not os.geteuid()

    def serve() -> None:
        try:
            # The kernel must cache nothing: a disk's contents change when it is attached.
            options = {"foreground": True, "direct_io": True, "fsname": "treesearch"}
            # Root's monitors run as other users. The private folder above this one keeps everyone else out.
            mfusepy.FUSE(files, str(folder), allow_other=root, auto_unmount=not root, **options)
        except RuntimeError:
            files.mounted.set_result(False)

    threading.Thread(target=serve, daemon=True).start()
    if (mounted := files.mounted.result()) and root:
        files.unmounter = mounts.unmount_at_exit(folder)
    return mounted
