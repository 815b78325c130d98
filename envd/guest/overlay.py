"""gVisor's root: the image, under an overlay in memory. What the overlay holds is all that can have changed."""

import os

from envd.guest import kernel, scan
from envd.guest.operations import operation

_MAX_FOLDERS = 20_000


@operation("written_folders")
def written_folders() -> list[bytes] | None:
    """The folders with anything in or below them that is not as the image has it. None where that cannot be told.

    Before the overlay changes a file, it copies every folder above it. Unlike the image's, such a copy has no blocks.
    """
    if not kernel.GVISOR or os.stat("/").st_blocks or not scan.has_one_file_system():
        return None
    found = [b"/"]
    for folder in found:
        try:
            with os.scandir(folder) as entries:
                below = [entry for entry in entries if entry.is_dir(follow_symlinks=False)]
            found += [
                entry.path for entry in below if entry.path not in scan.KERNEL_MOUNTS and not entry.stat().st_blocks
            ]
        except OSError:
            return None
        if len(found) > _MAX_FOLDERS:
            return None
    return found
