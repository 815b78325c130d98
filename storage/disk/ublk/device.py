"""The service's end of a ublk device: its lifetime, and the host's page cache between the monitor and the overlay."""

import fcntl
import os
import struct
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from storage.disk.ublk import control
from storage.disk.ublk.control import Control, DeviceId
from storage.sectors import SECTOR

_SET_BLOCK_SIZE = 0x4008_1271
_ORPHANED_REQUEST_MS = "1000"


class BlockDevice:
    """The kernel is slow to start and remove one, so that is done here, where no other disk waits for it."""

    def __init__(self, size: int, server_pid: int, serve: Callable[[DeviceId], None]) -> None:
        with ExitStack() as held, ExitStack() as undo:
            commands = Control(held)
            with commands.adding() as device:
                serve(device)
            undo.callback(commands.remove, device)
            commands.start(device, size, server_pid)
            self._id, self.path = device, device.block_path
            # A request that a killed disk server was serving fails only at this timeout. A living one is not hurried.
            with suppress(OSError):
                Path("/sys/block", self.path.name, "queue/io_timeout").write_text(_ORPHANED_REQUEST_MS)
            # It still reads as zeros. From here on the host cannot mount it, and udev does not probe it.
            self._file = undo.enter_context(open(os.open(self.path, os.O_RDONLY | os.O_EXCL), "rb", buffering=0))
            fcntl.flock(self._file, fcntl.LOCK_EX)
            self._set_block_size(SECTOR)  # Or a write of one sector would reach the overlay as a whole page.
            undo.pop_all()

    def flush(self) -> None:
        """Bring all that the monitor has written to the overlay."""
        os.fsync(self._file)

    def drop_cache(self) -> None:
        """A change of block size drops every page. BLKFLSBUF and fadvise pass over those that are busy."""
        self._set_block_size(2 * SECTOR)
        self._set_block_size(SECTOR)

    def close(self) -> None:
        if self._file.closed:
            return
        with self._file:  # While it is open, no other device can get its number.
            with suppress(OSError):  # Removal would flush too, but under a lock that all devices share.
                self.flush()
            control.remove(self._id)

    def _set_block_size(self, size: int) -> None:
        fcntl.ioctl(self._file, _SET_BLOCK_SIZE, struct.pack("i", size))
