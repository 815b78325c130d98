"""Reserving paths for a grader, in a guest where anything may have been left at them and may still be running.

Each is made anew under a random name, covered for the running processes, and only then swapped into place. So there is
no moment at which one of them could reach it, and none has to be stopped. The guest is fit for nothing else afterwards.
"""

import errno
import fcntl
import os
import stat
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from envd.guest import defaults, files, kernel, libc, namespaces, sessions
from envd.guest.accounts import ROOT
from envd.guest.operations import operation
from envd.protocol import Refused

_ALWAYS_SHARED = "/", "/tmp", "/var/tmp", "/run", "/dev/shm"
_LOGS, _VERIFIER = "/logs", "/logs/verifier"
_TRIES = 200
_OVERTAKEN = errno.ENOENT, errno.EEXIST, errno.ENOTEMPTY, errno.EISDIR, errno.ENOTDIR
_GET_FLAGS, _SET_FLAGS, _IMMUTABLE_OR_APPEND_ONLY = 0x80086601, 0x40086602, 0x30
_AT_FDCWD, _RENAME_NOREPLACE, _RENAME_EXCHANGE = -100, 1, 2


@operation("reserve")
def reserve(paths: list[str], rewards: list[str], cwd: str | None, user: str | None, session: str | None) -> list[str]:
    """Make each of `paths` an empty file, and clear the way for `rewards`. Only `session` and later commands see them.

    Returns the rewards that had to be made as empty files too, because their folder is shared.
    """
    account = ROOT
    with suppress(Refused):  # It is for the command to report a missing user.
        account = defaults.account(user)
    wanted = {path: defaults.resolve(path, ROOT) for path in rewards}
    shared = {os.path.realpath(path) for path in (*_ALWAYS_SHARED, account.home, defaults.resolve(cwd or ".", account))}
    split = namespaces.MountNamespaceSplit(sessions.pid_of(session))
    reserver = _Reserver(split, set(wanted.values()), shared, account.uid)
    made = [path for path in rewards if reserver.reserve(wanted[path])]
    for path in paths:
        reserver.reserve(defaults.resolve(path, ROOT), is_reward=False)
    # Graders in Harbor's layout often begin by clearing this folder, which would undo the cover on the folder itself.
    if _VERIFIER in map(os.path.dirname, wanted.values()) and _LOGS not in shared and _holds_only_folders(_LOGS):
        split.cover_entry(_VERIFIER)
    return made


def _holds_only_folders(folder: str) -> bool:
    """Otherwise a service may be keeping its own files there, and the grader must see them come and go."""
    return all(
        entry.is_dir(follow_symlinks=False) for entry in os.scandir(folder) if not entry.name.startswith(".envd-")
    )


class _Reserver:
    def __init__(self, split: namespaces.MountNamespaceSplit, rewards: set[str], shared: set[str], grader: int) -> None:
        self._split, self._rewards, self._shared, self._grader = split, rewards, shared, grader
        self._private: set[str] = set()

    def reserve(self, path: str, is_reward: bool = True) -> bool:
        """Tells whether it made a file."""
        for _ in range(_TRIES):
            with suppress(FileNotFoundError, FileExistsError, NotADirectoryError):  # A running process got in between.
                return self._reserve(path, is_reward)
        return self._reserve(path, is_reward)

    def _reserve(self, path: str, is_reward: bool) -> bool:
        *names, last = path[1:].split("/")
        folder = "/"
        _unlock(folder)
        for depth, name in enumerate(names, 1):
            step, for_reward = os.path.join(folder, name), is_reward and depth == len(names)
            if step in self._private:
                pass
            elif folder in self._private:
                if not os.path.isdir(step):
                    os.mkdir(step)
                    os.chmod(step, 0o1777 if for_reward else 0o755)
                    self._private.add(step)
            elif not os.path.isdir(step) or (for_reward and self._holds_only_rewards(step, os.path.dirname(path))):
                self._replace_folder(step, for_reward)
            else:
                self._keep(step)
            folder = os.path.realpath(step)
        target = os.path.join(folder, last)
        if folder in self._private:
            if not is_reward:
                os.close(os.open(target, os.O_WRONLY | os.O_CREAT, 0o644))
            return not is_reward
        self._replace_file(target, is_reward)
        if is_reward and not self._split.hides:
            os.unlink(target)
            return False
        return True

    def _holds_only_rewards(self, folder: str, named: str) -> bool:
        if os.path.realpath(folder) in self._shared:
            return False
        return all(f"{named}/{name}" in self._rewards for name in os.listdir(folder))

    def _keep(self, folder: str) -> None:
        self._split.pin(folder)
        real = os.path.realpath(folder)
        _unlock(real)
        while real != "/":
            self._split.pin(real)
            real = os.path.dirname(real)

    def _replace_folder(self, path: str, for_reward: bool) -> None:
        old = os.stat(path) if os.path.isdir(path) else None
        os.mkdir(new := _beside(path), 0)
        self._split.cover(new, None)
        os.chmod(new, stat.S_IMODE(old.st_mode) if old else 0o1777 if for_reward else 0o755)
        if old:
            os.chown(new, old.st_uid, old.st_gid)
        _swap_in(new, path)
        self._private.add(path)

    def _replace_file(self, path: str, is_reward: bool) -> None:
        old = os.lstat(path) if os.path.isfile(path) and not os.path.islink(path) and not is_reward else None
        os.close(os.open(new := _beside(path), os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0))
        if old:
            self._split.cover(new, path)
        else:
            with _empty_file(_beside(path)) as decoy:
                self._split.cover(new, decoy)
        os.chown(new, *((old.st_uid, old.st_gid) if old else (self._grader if is_reward else 0, 0)))
        os.chmod(new, stat.S_IMODE(old.st_mode) if old else 0o644)
        _swap_in(new, path)


def _beside(path: str) -> str:
    return os.path.join(os.path.dirname(path), f".envd-{os.urandom(8).hex()}")


@contextmanager
def _empty_file(path: str) -> Iterator[str]:
    """Anyone may write to it. A mount of it outlasts its name."""
    with libc.closing(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL)) as descriptor:
        os.fchmod(descriptor, 0o666)
    try:
        yield path
    finally:
        with suppress(FileNotFoundError):
            os.unlink(path)


def _swap_in(new: str, path: str) -> None:
    namespaces.unmount(path)
    for _ in range(_TRIES):
        _unlock(path)
        try:
            return (_replace_in_two_steps if kernel.GVISOR else _replace)(new, path)
        except OSError as error:
            if error.errno not in _OVERTAKEN:
                raise
    raise OSError(errno.EBUSY, "Another process keeps replacing it", path)


def _replace(new: str, path: str) -> None:
    how = _RENAME_EXCHANGE if os.path.lexists(path) else _RENAME_NOREPLACE
    libc.call("renameat2", _AT_FDCWD, os.fsencode(new), _AT_FDCWD, os.fsencode(path), how)
    _discard(new)


def _replace_in_two_steps(new: str, path: str) -> None:
    """gVisor's overlay cannot exchange two names. Whatever takes the name in between is moved away on the next try."""
    old = _beside(path)
    with suppress(FileNotFoundError):
        os.rename(path, old)
    try:
        os.rename(new, path)
    finally:
        _discard(old)


def _discard(path: str) -> None:
    with suppress(OSError):
        files.remove(path, "root")


def _unlock(path: str) -> None:
    """Undo `chattr +i` and `+a`."""
    with suppress(OSError):
        if stat.S_IFMT(os.lstat(path).st_mode) in (stat.S_IFREG, stat.S_IFDIR):
            with libc.closing(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)) as descriptor:
                [flags] = struct.unpack("i", fcntl.ioctl(descriptor, _GET_FLAGS, bytes(4)))
                if flags & _IMMUTABLE_OR_APPEND_ONLY:
                    fcntl.ioctl(descriptor, _SET_FLAGS, struct.pack("i", flags & ~_IMMUTABLE_OR_APPEND_ONLY))
