"""Reading, listing and rearranging files. Where a request names a user, that user's rights apply."""

import errno
import os
import stat

from envd.guest import accounts, defaults, kernel, libc
from envd.guest.operations import Fields, operation
from envd.protocol import Refused

METADATA = "user.e2b."
"""The extended attributes that hold a file's metadata begin with this."""
_MAX_READ = 1 << 20
_MAX_ENTRIES = 50_000
_MAX_EXTENTS = 100_000
_TYPES = {stat.S_IFREG: "file", stat.S_IFDIR: "directory", stat.S_IFLNK: "symlink"}


class Describer:
    """Makes the entries that replies hold. It reads the account files once, however many it makes."""

    def __init__(self) -> None:
        self._users = accounts.names("/etc/passwd")
        self._groups = accounts.names("/etc/group")

    def entry(self, path: str) -> Fields:
        status = os.lstat(path)
        return {
            "name": os.path.basename(path) or "/",
            "path": path,
            "type": _TYPES.get(stat.S_IFMT(status.st_mode), "other"),
            "size": status.st_size,
            "mode": stat.S_IMODE(status.st_mode),
            "owner": self._users.get(status.st_uid, str(status.st_uid)),
            "group": self._groups.get(status.st_gid, str(status.st_gid)),
            "mtime": status.st_mtime,
            "target": os.readlink(path) if stat.S_ISLNK(status.st_mode) else None,
            "leads_to": _leads_to(path) if stat.S_ISLNK(status.st_mode) else None,
            "metadata": _metadata(path),
        }


def _leads_to(link: str) -> str | None:
    return "directory" if os.path.isdir(link) else "file" if os.path.isfile(link) else None


def _metadata(path: str) -> dict[str, str]:
    try:
        names = [name for name in os.listxattr(path, follow_symlinks=False) if name.startswith(METADATA)]
        return {name.removeprefix(METADATA): os.fsdecode(os.getxattr(path, name)) for name in names}
    except OSError:
        return {}


def require_regular(path: str) -> os.stat_result:
    """Opening a FIFO or a device could block envd, or do worse."""
    status = os.stat(path)
    if stat.S_ISDIR(status.st_mode):
        raise Refused("EISDIR", f"{path}: Is a directory")
    if not stat.S_ISREG(status.st_mode):
        raise Refused("EINVAL", f"{path}: Not a regular file")
    return status


@operation("read")
def read(path: str, offset: int = 0, size: int = _MAX_READ, user: str | int | None = None) -> Fields:
    """The reply's `size` is the whole file's, and is past the end of `data` exactly when there is more to read."""
    if offset < 0 or not 0 <= size <= _MAX_READ:
        raise Refused("EINVAL", f"offset must not be negative, and size must be from 0 to {_MAX_READ}")
    account = defaults.account(user)
    path = defaults.resolve(path, account)
    with account:
        stated = require_regular(path).st_size
        with libc.closing(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)) as descriptor:
            # Files in /proc and /sys misstate their size, so look one byte further.
            data = bytearray()
            while len(data) <= size and (more := os.pread(descriptor, size + 1 - len(data), offset + len(data))):
                data += more
    end = offset + len(data)
    if len(data) > size:
        end = max(end, stated)
    elif not data:
        end = min(end, stated)
    return {"data": data[:size], "size": end}


@operation("extents")
def extents(path: str) -> list[tuple[int, int]]:
    """The start and end of each part that is no hole. If there are too many, the last takes in all the rest."""
    size, found, end = require_regular(path).st_size, list[tuple[int, int]](), 0
    if kernel.GVISOR:
        return _extents_by_reading(path, size)
    with open(path, "rb", 0) as file:
        while end < size:
            try:
                start = file.seek(end, os.SEEK_DATA)
            except OSError as error:
                if error.errno == errno.ENXIO:
                    break
                raise
            end = file.seek(start, os.SEEK_HOLE) if len(found) < _MAX_EXTENTS else size
            found.append((start, end))
    return found


def _extents_by_reading(path: str, size: int) -> list[tuple[int, int]]:
    if size > kernel.LARGEST_READ_WHOLE:
        raise Refused("ENOSPC", f"{path}: gVisor copies no file of over {kernel.LARGEST_READ_WHOLE >> 30} GiB")
    found, zeros, chunk = list[tuple[int, int]](), bytes(_MAX_READ), bytearray(_MAX_READ)
    with open(path, "rb") as file:
        for start in range(0, size, _MAX_READ):
            count = file.readinto(chunk)
            if not chunk.startswith(zeros[:count]):
                found.append((found.pop()[0] if found and found[-1][1] == start else start, start + count))
    return found


@operation("fill")
def fill(path: str, offset: int, data: bytes, mode: int | None = None) -> None:
    """Write as root to a file that exists, which then ends where `data` does. Unlike `write`, this keeps its inode."""
    require_regular(path := defaults.resolve(path, accounts.ROOT))
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(data)
        file.truncate()
    if mode is not None:
        os.chmod(path, mode)


@operation("stat")
def describe(path: str, user: str | int | None = None) -> Fields:
    account, describer = defaults.account(user), Describer()
    with account:
        return describer.entry(defaults.resolve(path, account))


@operation("list")
def list_folder(path: str, depth: int = 1, user: str | int | None = None) -> list[Fields]:
    """Entries in order of name, each folder followed by its own. Links below `path` are not followed."""
    if depth < 1:
        raise Refused("EINVAL", "depth must be at least 1")
    account, describer = defaults.account(user), Describer()
    entries: list[Fields] = []

    def visit(folder: str, levels: int) -> None:
        for name in sorted(os.listdir(folder)):
            if len(entries) == _MAX_ENTRIES:
                raise Refused("E2BIG", f"{path}: More than {_MAX_ENTRIES} entries")
            try:
                entries.append(entry := describer.entry(os.path.join(folder, name)))
                if levels > 1 and entry["type"] == "directory":
                    visit(entry["path"], levels - 1)
            except (FileNotFoundError, PermissionError):
                continue  # One entry that has vanished, or is private, should not hide the others.

    with account:
        visit(defaults.resolve(path, account), depth)
    return entries


@operation("mkdir")
def make_folder(path: str, user: str | int | None = None) -> Fields:
    """Only the first release's server asks for this, and it may be given a newer node."""
    account, describer = defaults.account(user), Describer()
    path = defaults.resolve(path, account)
    with account:
        os.makedirs(path)
        return describer.entry(path)


@operation("move")
def move(source: str, destination: str, user: str | int | None = None) -> Fields:
    account, describer = defaults.account(user), Describer()
    source, destination = defaults.resolve(source, account), defaults.resolve(destination, account)
    with account:
        os.lstat(source)  # Make no folders for a move that cannot happen.
        if not os.path.lexists(parent := os.path.dirname(destination)):
            os.makedirs(parent, exist_ok=True)
        os.rename(source, destination)
        return describer.entry(destination)


@operation("remove")
def remove(path: str, user: str | int | None = None) -> None:
    """Remove a file, a link, or a folder with all that it holds."""
    account = defaults.account(user)
    resolved = defaults.resolve(path, account)
    if not path or os.path.basename(resolved) in ("", ".."):
        raise Refused("EINVAL", f"refusing to remove {path!r}")
    with account:
        remove_tree(resolved)


def remove_tree(path: str) -> None:
    pending = [path]
    while pending:
        if not stat.S_ISDIR(os.lstat(last := pending[-1]).st_mode):
            os.unlink(pending.pop())
        elif names := os.listdir(last):
            pending += [f"{last}/{name}" for name in names]
        else:
            os.rmdir(pending.pop())
