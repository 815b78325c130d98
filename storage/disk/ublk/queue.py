"""The disk server's end of a ublk device: a thread that answers its requests."""

import ctypes
import errno
import mmap
import struct
import threading
from concurrent.futures import Future
from contextlib import ExitStack, suppress

from storage import linux
from storage.disk.overlay import Overlay
from storage.disk.ublk.control import LONGEST_REQUEST, DeviceId
from storage.disk.ublk.uring import Ring, buffer
from storage.errors import StorageError
from storage.sectors import SECTOR

_FETCH, _COMMIT_AND_FETCH = 0xC010_7520, 0xC010_7521
_COMMAND = struct.Struct("=4xiQ")  # The last request's result, and where the data goes.
_REQUEST = struct.Struct("=BB2xIQ")  # Operation, flags, sectors, first sector.
_READ, _WRITE = 0, 1
_FAIL_FAST = 1
"""The host's kernel flags its own reading ahead so. If that fails, it asks again for what is really wanted."""

_CAPABILITIES_V3, _SYS_ADMIN, _SET_IO_FLUSHER = 0x2008_0522, 21, 57


def serve(device: DeviceId, disk: Overlay) -> None:
    """Returns once the device can be started. It is served until it is removed."""
    ready: Future[None] = Future()

    def run() -> None:
        try:
            _answer_requests(device, disk, ready)
        except Exception as error:
            if ready.done():
                raise
            ready.set_exception(error)
        finally:  # Unless the disk is being closed, its guest now gets errors that the overlay never sees.
            disk.fault = disk.fault or StorageError(f"{device.block_path} was removed while a guest was using it")

    threading.Thread(target=run, daemon=True).start()
    ready.result()


def _answer_requests(device: DeviceId, disk: Overlay, ready: Future[None]) -> None:
    with ExitStack() as held:
        queue = held.enter_context(device.queue_path.open("r+b", buffering=0)).fileno()
        request = held.enter_context(mmap.mmap(queue, mmap.PAGESIZE, prot=mmap.PROT_READ))
        data = held.enter_context(mmap.mmap(-1, LONGEST_REQUEST, mmap.MAP_PRIVATE))
        address, ring = ctypes.addressof(ctypes.c_char.from_buffer(data)), Ring(held)
        with suppress(PermissionError):  # Or a host short of memory may make this thread wait for its own writes.
            linux.call("prctl", _SET_IO_FLUSHER, 1, 0, 0, 0)
        drop_sys_admin()  # The kernel never reads a partition table from a device that such a thread serves.
        ring.submit(queue, _FETCH, _COMMAND.pack(0, address))
        ready.set_result(None)
        while ring.result() == 0:
            result = _answer(disk, data, *_REQUEST.unpack_from(request))
            ring.submit(queue, _COMMIT_AND_FETCH, _COMMAND.pack(result, address))


def _answer(disk: Overlay, data: mmap.mmap, operation: int, flags: int, sectors: int, start: int) -> int:
    """Flush is not offered: only a capture makes a disk durable."""
    offset, length = start * SECTOR, sectors * SECTOR
    try:
        if operation == _READ:
            data[:length] = disk.read(offset, length, speculative=bool(flags & _FAIL_FAST))
        elif operation == _WRITE:
            disk.write(offset, data[:length])
        else:
            return -errno.EOPNOTSUPP
    except OSError:
        return -errno.EIO
    return length


def drop_sys_admin() -> None:
    """For this thread alone."""
    header, sets = buffer(struct.pack("=Ii", _CAPABILITIES_V3, 0)), buffer(bytes(24))
    linux.call("capget", header, sets)
    ctypes.c_uint32.from_buffer(sets).value &= ~(1 << _SYS_ADMIN)
    linux.call("capset", header, sets)
