"""What builds need: mounting and sealing the disk, and moving many files at once. The host has parsed the archives."""

import fcntl
import os
import signal
import stat
import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from envd.guest import accounts, boot, files, libc, loop, network
from envd.guest.operations import Fields, Waiting, operation
from envd.protocol import Refused

_EXT4_IOC_RESIZE_FS = 0x40086610
_REMOUNT_READ_ONLY = 32 | 1
_HOSTS = b"127.0.0.1 localhost", b"::1 ip6-localhost localhost", b"127.0.1.1 sandbox"
_SEAL_ATTEMPTS = 100
_PACK_BYTES = 1 << 20

_packing: Iterator[list[Any]] = iter(())


@operation("attach")
def attach(only_disk: bool = False, grow_to: int = 0) -> None:
    """Mount the disk of a bare guest. With `only_disk`, every path leads to it, even /proc, /sys and /dev."""
    boot.switch_to_disk()
    if grow_to:
        with libc.closing(os.open("/", os.O_RDONLY)) as root:
            fcntl.ioctl(root, _EXT4_IOC_RESIZE_FS, struct.pack("Q", grow_to // os.fstatvfs(root).f_frsize))
    if not only_disk:
        boot.mount_kernel_file_systems()
        network.write_resolv_conf()
        _fill_hosts_file()


def _fill_hosts_file() -> None:
    """Images count on their runtime for this file."""
    with suppress(OSError), open("/etc/hosts", "a+b") as hosts:
        known = os.pread(hosts.fileno(), 1 << 20, 0).split()
        hosts.writelines(b"\n" + line + b"\n" for line in _HOSTS if line.split()[1] not in known)


@operation("seal")
def seal() -> Waiting[None]:
    """End every process and leave the disk clean, so that it is whole without this memory."""
    for _ in range(_SEAL_ATTEMPTS):
        with suppress(ProcessLookupError):
            os.kill(-1, signal.SIGKILL)
        with suppress(OSError):  # Busy, until the last process that was writing has gone.
            return libc.mount("", "/", flags=_REMOUNT_READ_ONLY)
        loop.schedule((pause := loop.Waiter()).fire, 0.05)
        yield pause
    os.sync()  # The kernel itself holds a file, as it does for a loop device.


@operation("account")
def account(user: str) -> list[int]:
    found = accounts.find(user)
    return [found.uid, found.gid]


@operation("is_folder")
def is_folder(path: str) -> bool:
    return os.path.isdir(path)


@operation("unpack")
def unpack(changes: list[list[Any]]) -> None:
    """Each change is a name in `_CHANGES`, an absolute path, and that function's other arguments."""
    for kind, path, *arguments in changes:
        try:
            _CHANGES[kind](path, *arguments)
        except OSError as error:
            raise OSError(error.errno, error.strerror, path) from None


def _file(path: str, data: bytes, offset: int, metadata: list[Any] | None) -> None:
    """A large file comes in pieces, and its metadata with the last."""
    if offset:
        descriptor = os.open(path, os.O_WRONLY | os.O_NOFOLLOW)
    else:
        descriptor = _create(path, lambda: os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
    with libc.closing(descriptor):
        while data:
            written = os.pwrite(descriptor, data, offset)
            data, offset = data[written:], offset + written
        if metadata:
            _apply(descriptor, *metadata)


def _folder(path: str, metadata: list[Any]) -> None:
    if os.path.islink(path) or not os.path.isdir(path):
        _create(path, lambda: os.mkdir(path))
    _apply(path, *metadata)


def _merge(path: str, metadata: list[Any]) -> None:
    """Like `_folder`, but a link to a folder stays, as COPY has it."""
    if not (os.path.islink(path) and os.path.isdir(path)):
        _folder(path, metadata)


def _parents(path: str, uid: int, gid: int) -> None:
    if not os.path.isdir(path):
        _parents(os.path.dirname(path), uid, gid)
        os.mkdir(os.path.realpath(path))
        os.chown(path, uid, gid)


def _symlink(path: str, target: str, metadata: list[Any]) -> None:
    _create(path, lambda: os.symlink(target, path))
    os.lchown(path, metadata[1], metadata[2])
    _touch(path, metadata[3])


def _link(path: str, target: str) -> None:
    if path != target:
        _create(path, lambda: os.link(target, path, follow_symlinks=False))


def _device(path: str, kind: int, major: int, minor: int, metadata: list[Any]) -> None:
    _create(path, lambda: os.mknod(path, kind, os.makedev(major, minor)))
    _apply(path, *metadata)


def _touch(path: str, mtime: float) -> None:
    with suppress(FileNotFoundError, NotADirectoryError):
        os.utime(path, (mtime, mtime), follow_symlinks=False)


def _hide(folder: str, name: str | None) -> None:
    """A whiteout of one name, or of all. It never follows a link: its layer is about to put a folder there."""
    if os.path.isdir(folder) and os.path.realpath(folder) == folder:
        for each in os.listdir(folder) if name is None else [name]:
            if os.path.lexists(path := os.path.join(folder, each)):
                files.remove_tree(path)


def _create(path: str, make: Any) -> Any:
    """Most paths are new and their folder exists, so look only once that has proved wrong."""
    try:
        return make()
    except FileExistsError:
        files.remove_tree(path)
    except FileNotFoundError:
        os.makedirs(os.path.realpath(os.path.dirname(path)), exist_ok=True)
    return make()


def _apply(file: str | int, mode: int, uid: int, gid: int, mtime: float, xattrs: dict[str, bytes]) -> None:
    os.chown(file, uid, gid)  # First, since it clears set-id bits and capabilities.
    os.chmod(file, mode)
    for name, value in xattrs.items():
        os.setxattr(file, name, value)
    os.utime(file, (mtime, mtime))


_CHANGES: dict[str, Any] = {
    change.__name__[1:]: change
    for change in (_file, _folder, _merge, _parents, _symlink, _link, _device, _touch, _hide)
}


@operation("pack")
def pack(path: str | None = None) -> list[list[Any]]:
    """Start on a file or folder, or go on with the last. Gives some of `_walk`, and nothing at its end."""
    global _packing
    if path is not None:
        _packing = _walk(path)
    batch, size = [], 0
    for item in _packing:
        batch.append(item)
        if (size := size + len(item[2]) + 4096) >= _PACK_BYTES:
            break
    return batch


def _walk(top: str) -> Iterator[list[Any]]:
    """A path, its status, and its first bytes or its link's target. More bytes follow with no status."""
    pending = [top]
    while pending:
        path = pending.pop()
        real = os.path.realpath(path) if path == top else path
        status = os.lstat(real)
        xattrs = {} if stat.S_ISLNK(status.st_mode) else {name: os.getxattr(real, name) for name in os.listxattr(real)}
        fields: Fields = {name: getattr(status, f"st_{name}") for name in ("mode", "uid", "gid", "mtime", "size")}
        fields |= {"xattrs": xattrs, "inode": status.st_ino if status.st_nlink > 1 else 0}
        if stat.S_ISREG(status.st_mode):
            with open(real, "rb") as file:
                yield [path, fields, file.read(_PACK_BYTES)]
                while data := file.read(_PACK_BYTES):
                    yield [path, None, data]
        elif stat.S_ISLNK(status.st_mode):
            yield [path, fields, os.fsencode(os.readlink(real))]
        elif stat.S_ISDIR(status.st_mode):
            yield [path, fields, b""]
            pending += [os.path.join(path, name) for name in sorted(os.listdir(real), reverse=True)]
        elif path == top:
            raise Refused("EINVAL", f"{path}: Not a file or a folder")
