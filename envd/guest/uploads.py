"""Writing a file in chunks. Readers see the old contents or the new, never a part."""

import itertools
import os
import stat
from contextlib import suppress

from envd.guest import defaults, loop
from envd.guest.accounts import Account
from envd.guest.files import Describer, make_parents, require_regular
from envd.guest.operations import Fields, operation
from envd.protocol import Refused

_ABANDONED_AFTER = 300.0

_numbers = itertools.count(1)
_uploads: dict[int, "_Upload"] = {}


class _Upload:
    def __init__(self, path: str, account: Account) -> None:
        self.number = next(_numbers)
        self._path = path
        self._account = account
        self._replaced: os.stat_result | None = None
        with account:
            self._target = os.path.realpath(path)
            with suppress(FileNotFoundError):
                self._replaced = require_regular(self._target)
            if self._replaced and not os.access(self._target, os.W_OK):
                raise Refused("EACCES", f"{path}: Permission denied")
            make_parents(self._target)
            self._temporary = os.path.join(os.path.dirname(self._target), f".envd-{os.urandom(8).hex()}")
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

    def commit(self, mode: int | None) -> Fields:
        if self._replaced:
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
) -> Fields:
    """The first chunk settles the path and the user, and the last one the mode. Any failure ends the upload."""
    if upload is None:
        account = defaults.account(user)
        current = _Upload(defaults.resolve(path, account), account)
    elif upload in _uploads:
        current = _uploads[upload]
    else:
        raise Refused("ESTALE", f"the upload to {path} has ended")
    try:
        current.append(data)
        reply = current.commit(mode) if last else {"upload": current.number}
    except BaseException:
        current.close()
        raise
    if last:
        current.close()
    return reply
