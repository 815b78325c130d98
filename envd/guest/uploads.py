"""Writing a file in chunks. Readers see the old contents or the new, never a part."""

import itertools
import os
import stat
from contextlib import suppress

from envd.guest import accounts, defaults, loop
from envd.guest.accounts import Account
from envd.guest.files import Describer, require_regular
from envd.guest.operations import Fields, operation
from envd.protocol import Refused

TEMPORARY = ".envd-"
REPLACEMENT = ".envd-replace-"
"""How a temporary file's name begins if the file that it will become exists already."""
_ABANDONED_AFTER = 300.0

_numbers = itertools.count(1)
_uploads: dict[int, "_PartialFile"] = {}


class _PartialFile:
    def __init__(self, path: str, account: Account, owner: Account | None) -> None:
        self.number = next(_numbers)
        self._path = path
        self._account = account
        self._owner = owner
        self._replaced: os.stat_result | None = None
        with account:
            self._target = os.path.realpath(path)
            with suppress(FileNotFoundError):
                self._replaced = require_regular(self._target)
            if self._replaced and not os.access(self._target, os.W_OK):
                raise Refused("EACCES", f"{path}: Permission denied")
            _make_folders(os.path.dirname(self._target), owner)
            name = (REPLACEMENT if self._replaced else TEMPORARY) + os.urandom(8).hex()
            self._temporary = os.path.join(os.path.dirname(self._target), name)
            try:
                self._descriptor = os.open(self._temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
            except OSError as error:
                raise OSError(error.errno, error.strerror, path) from None
        _uploads[self.number] = self

    def append(self, data: bytes) -> None:
        rest = memoryview(data)
        with self._account:
            while rest:
                rest = rest[os.write(self._descriptor, rest) :]
        loop.schedule(self.close, _ABANDONED_AFTER)

    def commit(self, mode: int | None, attributes: dict[str, bytes]) -> Fields:
        for name, value in attributes.items():
            os.setxattr(self._descriptor, name, value)
        if self._owner:
            os.fchown(self._descriptor, self._owner.uid, self._owner.gid)
        elif self._replaced:
            os.fchown(self._descriptor, self._replaced.st_uid, self._replaced.st_gid)
        if mode is None:
            os.fchmod(self._descriptor, stat.S_IMODE(self._replaced.st_mode) if self._replaced else 0o644)
        else:
            with self._account:  # Only the owner may choose a mode.
                os.fchmod(self._descriptor, mode)
        describer = Describer()
        with self._account:
            os.rename(self._temporary, self._target)
            return describer.entry(self._path)

    def close(self) -> None:
        del _uploads[self.number]
        loop.unschedule(self.close)
        os.close(self._descriptor)
        with suppress(OSError):
            os.unlink(self._temporary)


@operation("write")
def write(
    path: str,
    data: bytes,
    upload: int | None = None,
    last: bool = True,
    mode: int | None = None,
    user: str | int | None = None,
    owner: str | None = None,
    attributes: dict[str, bytes] | None = None,
) -> Fields:
    """The first chunk settles the path, the user who writes and any other owner of what is made.

    The last one settles the mode and the extended attributes. Any failure ends the upload.
    """
    if upload is None:
        account = defaults.account(user)
        current = _PartialFile(defaults.resolve(path, account), account, accounts.find(owner) if owner else None)
    elif upload in _uploads:
        current = _uploads[upload]
    else:
        raise Refused("ESTALE", f"the upload to {path} has ended")
    try:
        current.append(data)
        reply = current.commit(mode, attributes or {}) if last else {"upload": current.number}
    except BaseException:
        current.close()
        raise
    if last:
        current.close()
    return reply


@operation("abandon")
def abandon(upload: int) -> None:
    if upload in _uploads:
        _uploads[upload].close()


@operation("provide_folder")
def provide_folder(path: str, owner: str) -> bool:
    """Make it as root, and give what is new to `owner`. Tells whether it was missing."""
    return _make_folders(path, accounts.find(owner))


def _make_folders(path: str, owner: Account | None) -> bool:
    missing = []
    while not os.path.lexists(path):
        missing.append(path)
        path = os.path.dirname(path)
    if not os.path.isdir(path):
        raise Refused("ENOTDIR", f"{path}: Not a directory")
    for folder in reversed(missing):
        if not os.path.isdir(folder):  # It is, if its last part is "..".
            os.mkdir(folder)
            if owner:
                os.chown(folder, owner.uid, owner.gid)
    return bool(missing)
