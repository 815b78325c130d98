"""Adding, starting and removing ublk devices. The layouts are those of the kernel's ublk_cmd.h."""

import ctypes
import errno
import fcntl
import os
import re
import secrets
import struct
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from storage import linux
from storage.disk.ublk.uring import Ring, buffer
from storage.errors import StorageError
from storage.sectors import SECTOR

CONTROL = Path("/dev/ublk-control")
LONGEST_REQUEST = 512 << 10
_OLDEST_KERNEL = 6, 12
"""The first long-term series that can remove a device without waiting for all who have it open."""

_GET_INFO, _REMOVE = 0x8020_7502, 0x8020_7514
_ADD, _START, _SET_PARAMETERS = 0xC020_7504, 0xC020_7506, 0xC020_7508
_COMMAND = struct.Struct("=IHHQQ8x")  # Device, queue, a buffer's length and address, an argument.
_INFO = struct.Struct("=HH4xII16xQ24x")  # Queues, their depth, the longest request, device, a word for our own use.
_PARAMETERS = struct.Struct("=II4x4BI4xQ8x")  # Length, kinds, four block sizes as shifts, longest request, sectors.
_ANY_NUMBER, _NO_QUEUE = 0xFFFF_FFFF, 0xFFFF
_OURS = b"tree"
_LOCK_TRIES = 200

_NO_MODULE = "the kernel's ublk driver is not loaded. Run `modprobe ublk_drv` (and give a container the host's /dev)"
_NO_PERMISSION = "this user may not add block devices. Run the server as root (in a container, with SYS_ADMIN)"
_NO_URING = "io_uring is turned off. Set the sysctl kernel.io_uring_disabled to 0, and allow it in any seccomp profile"
_NO_ROOM = "the kernel allows no more of its devices. Raise ublk_drv's parameter ublks_max well above max_vms"
_NO_NODE = "new devices do not appear in /dev. In a container, mount the host's /dev"
_SET_BLOCK_SIZE = 0x4008_1271
_ORPHANED_REQUEST_MS = "1000"


class UblkUnusable(StorageError):
    """Its argument is the cause and the fix."""

    def __str__(self) -> str:
        return f"Disks cannot go through ublk: {self.args[0]}, or set disk_transport to auto."


class DeviceId(NamedTuple):
    number: int
    tag: int
    """Numbers are used again. This is not, and it marks the device as a treesearch server's."""

    @property
    def queue_path(self) -> Path:
        return Path(f"/dev/ublkc{self.number}")

    @property
    def block_path(self) -> Path:
        return Path(f"/dev/ublkb{self.number}")


class Control:
    """For one thread, and for as long as `held` lasts."""

    def __init__(self, held: ExitStack) -> None:
        if tuple(map(int, re.findall(r"\d+", release := os.uname().release)[:2])) < _OLDEST_KERNEL:
            raise UblkUnusable("this is Linux {}. Use {}.{} or later".format(release, *_OLDEST_KERNEL))
        with _explaining({errno.ENOENT: _NO_MODULE, errno.EACCES: _NO_PERMISSION, errno.EPERM: _NO_PERMISSION}):
            self._file = held.enter_context(CONTROL.open("r+b", buffering=0))
        with _explaining({errno.EPERM: _NO_URING, errno.ENOSYS: _NO_URING}):
            self._ring = Ring(held)

    @contextmanager
    def adding(self) -> Iterator[DeviceId]:
        """A new device. Unless its queue is open when the block ends, it counts as abandoned."""
        tag = int.from_bytes(_OURS + secrets.token_bytes(4))
        # One request at a time is all that Firecracker makes, and all that an overlay serves.
        info = buffer(_INFO.pack(1, 1, LONGEST_REQUEST, _ANY_NUMBER, tag))
        fcntl.flock(self._file, fcntl.LOCK_SH)
        try:
            with _explaining({errno.EPERM: _NO_PERMISSION, errno.EACCES: _NO_ROOM}):
                self._command(_ADD, _ANY_NUMBER, info)
            device = DeviceId(_INFO.unpack(info.raw)[3], tag)
            try:
                if not device.queue_path.exists():
                    raise UblkUnusable(_NO_NODE)
                yield device
            except BaseException:
                self.remove(device)
                raise
        finally:
            fcntl.flock(self._file, fcntl.LOCK_UN)

    def start(self, device: DeviceId, size: int, server_pid: int) -> None:
        """Make the block device appear. Its queue must be waiting for requests."""
        parameters = _PARAMETERS.pack(_PARAMETERS.size, 1, 9, 9, 12, 9, LONGEST_REQUEST // SECTOR, size // SECTOR)
        self._command(_SET_PARAMETERS, device.number, buffer(parameters))
        self._command(_START, device.number, argument=server_pid)

    def remove(self, device: DeviceId) -> None:
        """Safe to repeat. Whoever still has it open gets errors from now on."""
        try:
            if self._identify(device.number) == device:
                self._command(_REMOVE, device.number)
        except OSError as error:
            if error.errno != errno.ENODEV:  # Another server has just found it abandoned.
                raise

    def remove_abandoned(self, numbers: list[int]) -> None:
        """Of any treesearch server. A queue can be open only once, so one that opens has lost its disk server."""
        if not self._exclude_adders():
            return
        for device in map(self._identify, numbers):
            if device and device.tag.to_bytes(8).startswith(_OURS):
                with suppress(OSError), device.queue_path.open("rb", buffering=0):
                    self.remove(device)

    def _exclude_adders(self) -> bool:
        """A server that is frozen halfway through must not hang this one."""
        for _ in range(_LOCK_TRIES):
            with suppress(BlockingIOError):
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return True
            time.sleep(0.01)
        return False

    def _identify(self, number: int) -> DeviceId | None:
        with suppress(OSError):  # It has gone, or is an ordinary user's.
            self._command(_GET_INFO, number, info := buffer(bytes(_INFO.size)))
            return DeviceId(number, _INFO.unpack(info.raw)[4])
        return None

    def _command(self, operation: int, number: int, data: linux.Buffer | None = None, argument: int = 0) -> None:
        length, address = (len(data), ctypes.addressof(data)) if data else (0, 0)
        self._ring.submit(self._file.fileno(), operation, _COMMAND.pack(number, _NO_QUEUE, length, address, argument))
        if (result := self._ring.result()) < 0:
            raise OSError(-result, f"ublk: {os.strerror(-result)}")


def require_ublk() -> None:
    """Raise `UblkUnusable` unless this process can add a device."""
    with ExitStack() as held, (control := Control(held)).adding() as device:
        control.remove(device)


def remove(device: DeviceId) -> None:
    with ExitStack() as held:
        Control(held).remove(device)


def remove_abandoned() -> None:
    """What servers left that were killed together with their disk servers."""
    if numbers := [int(path.name.removeprefix("ublkc")) for path in Path("/dev").glob("ublkc[0-9]*")]:
        with suppress(UblkUnusable), ExitStack() as held:
            Control(held).remove_abandoned(numbers)


@contextmanager
def _explaining(causes: dict[int, str]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in causes:
            raise UblkUnusable(causes[error.errno]) from error
        raise


class BlockDevice:
    """The service's end of a device: its lifetime, and the host's page cache between the monitor and the overlay.

    The kernel is slow to start and remove one, so that is done here, where no other disk waits for it.
    """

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
            remove(self._id)

    def _set_block_size(self, size: int) -> None:
        fcntl.ioctl(self._file, _SET_BLOCK_SIZE, struct.pack("i", size))
