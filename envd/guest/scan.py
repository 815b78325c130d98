"""What the host needs to compare two guests' files, and to copy from one to the other. Paths are bytes."""

import errno
import os
import signal
import stat
from _blake2 import blake2b  # hashlib would bring OpenSSL into every guest's memory.
from contextlib import suppress

from envd.guest import defaults, kernel
from envd.guest.operations import Fields, operation

KERNEL_MOUNTS = {b"/proc", b"/sys", b"/dev"}
_UNREACHABLE = errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG
_MAX_REPLY = 2 << 20


@operation("freeze")
def freeze() -> None:
    """Stop every process but envd, so that the files hold still."""
    with suppress(ProcessLookupError):
        os.kill(-1, signal.SIGSTOP)


@operation("resolve")
def resolve(paths: list[bytes]) -> list[tuple[bytes, bool]]:
    """Where each path really leads, and whether anything is there."""
    account = defaults.default_or_root()
    real = [os.path.realpath(os.fsencode(defaults.resolve(os.fsdecode(path), account))) for path in paths]
    return [(path, os.path.exists(path)) for path in real]


@operation("scan")
def scan(paths: list[bytes], into: list[bytes] | None = None) -> Fields:
    """Describe these and all below them, following no link. What one reply cannot hold is left in `pending`.

    With `into`, only those folders are entered. An entry is its path, mode, size, owner, group, inode and change time.
    A link's target stands for its time. A file has no time if its content may have changed without it.
    """
    entries, room, lstat = [], _MAX_REPLY, os.lstat
    entered = set(into or ())
    while paths and room > 0:
        path = paths.pop()
        try:
            status = lstat(path)
            changed: int | None
            mode, changed = status.st_mode, status.st_ctime_ns
            if mode & 0o170000 == stat.S_IFDIR and path not in KERNEL_MOUNTS and (into is None or path in entered):
                folder = path.rstrip(b"/") + b"/"
                paths += [folder + name for name in os.listdir(path)]
            target = os.readlink(path) if mode & 0o170000 == stat.S_IFLNK else None
        except OSError as error:
            if error.errno in _UNREACHABLE:
                continue
            raise
        if kernel.GVISOR and _changes_unseen(status):
            changed = None
        entries.append((path, mode, status.st_size, status.st_uid, status.st_gid, status.st_ino, target or changed))
        room -= len(path) + 50
    return {"entries": entries, "pending": paths}


def _changes_unseen(status: os.stat_result) -> bool:
    """In gVisor no write through a mapping moves the change time, and the mapping may be long gone."""
    written = stat.S_ISREG(status.st_mode) and status.st_dev != kernel.IMAGE_DEVICE
    return written and status.st_size <= kernel.LARGEST_READ_WHOLE


def has_one_file_system() -> bool:
    """Apart from the kernel's own."""
    with open("/proc/mounts", "rb") as mounts:
        return sum(b"/" + line.split()[1].split(b"/")[1] not in KERNEL_MOUNTS for line in mounts) <= 1


@operation("mapped")
def mapped_inodes() -> list[int]:
    """A write through a shared mapping need not move a file's change time."""
    found = set()
    for pid in filter(str.isdigit, os.listdir("/proc") if os.path.isdir("/proc") else ()):
        with suppress(OSError), open(f"/proc/{pid}/maps", "rb", 0) as file:
            if b" rw-s " in (maps := file.read()):
                found |= {int(line.split()[4]) for line in maps.splitlines() if b" rw-s " in line}
    return list(found)


@operation("digest")
def digest(paths: list[bytes]) -> list[bytes | None]:
    """A hash of each regular file."""
    return [_digest(path) for path in paths]


def _digest(path: bytes) -> bytes | None:
    if not os.path.isfile(path):
        return None
    hashed = blake2b(digest_size=20)
    with open(path, "rb", 0) as file:
        while data := file.read(1 << 16):
            hashed.update(data)
    return hashed.digest()


@operation("place")
def place(path: bytes, mode: int, owner: int, group: int, target: bytes | None = None) -> None:
    """Make a link or a folder, unless it is a file that was just written, and give it its owner and mode."""
    if target is not None:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        os.symlink(target, path)
    else:
        if stat.S_ISDIR(mode):
            os.makedirs(path, exist_ok=True)
        os.chmod(path, mode & 0o1777)
    os.lchown(path, owner, group)
