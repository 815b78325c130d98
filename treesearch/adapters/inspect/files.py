"""Reading and writing a guest's files, with the errors that Inspect expects.

The routes for files let root do the work for a user who is named. Inspect wants that user's own rights to apply, so
then a command does it.
"""

import errno
import io
import posixpath
from collections.abc import Iterator
from contextlib import aclosing, contextmanager

from inspect_ai.util import OutputLimitExceededError, SandboxEnvironmentLimits, SandboxUserUnsupportedError

from treesearch import AsyncSandbox, Forbidden, InvalidRequest, NotFound
from treesearch.adapters.inspect import commands
from treesearch.local_files import read_chunks

_REASONS = {
    "No such file or directory": errno.ENOENT,
    "Permission denied": errno.EACCES,
    "Operation not permitted": errno.EPERM,
    "Is a directory": errno.EISDIR,
    "Not a directory": errno.ENOTDIR,
    "Not a regular file": errno.EINVAL,
    "File name too long": errno.ENAMETOOLONG,
    "Too many levels of symbolic links": errno.ELOOP,
}
# The user may be root, who must not run what another has put on the image's PATH.
_PLAIN = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "LC_ALL": "C"}
_SECONDS = 600
_MAX_COMPLAINT = 1 << 16


async def read(sandbox: AsyncSandbox, path: str, user: str | None) -> bytes:
    limit, data = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE, bytearray()
    if user is not None:
        data = await _as_user(sandbox, user, path, f'exec head -c {limit + 1} -- "$0"', limit=limit + _MAX_COMPLAINT)
    else:
        with _as_os_errors(path):
            async with aclosing(sandbox._chunks("/files", path=path)) as chunks:
                while len(data) <= limit and (chunk := await anext(chunks, None)) is not None:
                    data += chunk
    if len(data) > limit:
        raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None)
    return bytes(data)


async def write(sandbox: AsyncSandbox, path: str, data: bytes, user: str | None) -> None:
    if user is not None:
        await _as_user(sandbox, user, path, 'mkdir -p -- "$(dirname -- "$0")" && exec cat > "$0"', stdin=data)
    else:
        with _as_os_errors(path):
            await sandbox._call("PUT", "/files", read_chunks(io.BytesIO(data)), path=path)


async def _as_user(
    sandbox: AsyncSandbox, user: str, path: str, line: str, stdin: bytes = b"", limit: int = _MAX_COMPLAINT
) -> bytearray:
    """What a shell line prints. It has the path as $0."""
    cwd = "/" if posixpath.isabs(path) else None  # The working folder may be closed to this user.
    argv = ["/bin/sh", "-c", line, path]
    seen = await commands.run(sandbox, argv, limit=limit, stdin=stdin, timeout=_SECONDS, cwd=cwd, env=_PLAIN, user=user)
    if not seen.exit_code:
        return seen.stdout
    complaint = seen.stderr.decode(errors="replace").strip()
    if complaint.startswith("there is no "):
        raise SandboxUserUnsupportedError(complaint)
    raise _os_error(complaint, path) or OSError(f"{path}: {complaint}")


@contextmanager
def _as_os_errors(path: str) -> Iterator[None]:
    """Only for what the guest says of the file. A sandbox that is gone is no missing file."""
    if "\0" in path:
        raise ValueError("embedded null byte")
    try:
        yield
    except (NotFound, Forbidden, InvalidRequest) as error:
        if refusal := _os_error(error.message, path):
            raise refusal from error
        raise


def _os_error(message: str, path: str) -> OSError | None:
    reason = message.rpartition(": ")[2]
    return OSError(_REASONS[reason], reason, path) if reason in _REASONS else None
