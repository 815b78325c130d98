"""ext4's inode tables, which show what changed far sooner than a walk does.

They are read through the disk's device, whose cache is the file system's own, so nothing needs to be synced.
"""

import os
import stat
import struct
from _blake2 import blake2b
from collections.abc import Iterator
from contextlib import suppress

from envd.guest import kernel, libc, scan
from envd.guest.operations import operation
from envd.protocol import Refused

_PER_RUN = 16
_META_BG, _64BIT = 0x10, 0x80


@operation("inode_runs")
def inode_runs() -> list[tuple[int, bytes]]:
    """A hash of each run of inodes, after the run's first number."""
    if kernel.GVISOR:
        raise Refused("EOPNOTSUPP", "there is no disk")
    if not scan.has_one_file_system():
        raise Refused("EXDEV", "there is more than one file system")
    return [(first, blake2b(run, digest_size=12).digest()) for first, run in _runs()]


@operation("inodes")
def inodes(runs: list[int]) -> list[tuple[int, int, bytes]]:
    """The number, count of names and hash of each inode in these runs that is in use."""
    wanted, found = set(runs), []
    for first, run in _runs():
        if first in wanted:
            size = len(run) // _PER_RUN
            for number in range(_PER_RUN):
                inode = run[number * size : (number + 1) * size]
                mode, links = struct.unpack_from("<H24xH", inode)
                if links:
                    names = 1 if stat.S_ISDIR(mode) else links
                    found.append((first + number, names, blake2b(inode, digest_size=12).digest()))
    return found


@operation("locate")
def locate(numbers: list[int]) -> list[bytes]:
    """Hints at these inodes' paths. The kernel knows every folder's, and those of the files that were lately used."""
    paths = []
    with libc.closing(os.open("/", os.O_RDONLY)) as root:
        for number in numbers:
            handle = struct.pack("IiII", 8, 1, number, 0)
            with suppress(OSError), libc.closing(libc.call("open_by_handle_at", root, handle, os.O_PATH)) as found:
                paths.append(os.readlink(b"/proc/self/fd/%d" % found))
    return paths


def _runs() -> Iterator[tuple[int, memoryview]]:
    with open("/dev/vda", "rb", 0) as file:
        disk = file.fileno()
        os.posix_fadvise(disk, 0, 0, os.POSIX_FADV_RANDOM)
        header = os.pread(disk, 1024, 1024)
        total, first_block, shift, per_group = struct.unpack_from("<I16xII12xI", header)
        inode_size, features = struct.unpack_from("<H6xI", header, 0x58)
        if features & _META_BG or per_group % _PER_RUN:
            raise Refused("EOPNOTSUPP", "this layout of ext4 is not known")
        block, run, groups = 1024 << shift, inode_size * _PER_RUN, total // per_group
        width = struct.unpack_from("<H", header, 0xFE)[0] if features & _64BIT else 32
        descriptors = os.pread(disk, groups * width, (first_block + 1) * block)
        for group in range(groups):
            descriptor = descriptors[group * width : (group + 1) * width].ljust(64, b"\0")
            low, unused_low, high, unused_high = struct.unpack_from("<8xI16xH10xI6xH", descriptor)
            used = per_group - (unused_high << 16 | unused_low)
            table = memoryview(os.pread(disk, -(-used // _PER_RUN) * run, (high << 32 | low) * block))
            for at in range(0, len(table), run):
                yield group * per_group + at // inode_size + 1, table[at : at + run]
