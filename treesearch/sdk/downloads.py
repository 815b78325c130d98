"""Writing a download to a file."""

import os
import secrets
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager
from pathlib import Path
from typing import IO

Destination = str | os.PathLike[str] | IO[bytes]


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` only once it is whole."""
    target = Path(path).expanduser()
    if target.exists() and not target.is_file():  # A pipe or a device must not be replaced.
        with target.open("wb") as file:
            yield file
        return
    target = target.resolve()
    partial = target.with_name(f".{secrets.token_hex(4)}.partial")
    try:
        with partial.open("xb") as file:
            if target.exists():
                partial.chmod(target.stat().st_mode)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        if error.filename == str(partial):
            error.filename = os.fspath(path)
        raise
    finally:
        partial.unlink(missing_ok=True)


async def save(chunks: AsyncGenerator[bytes], to: Destination) -> int:
    """Returns the number of bytes written."""
    if isinstance(to, str | os.PathLike):
        with atomic_write(to) as file:
            return await save(chunks, file)
    written = 0
    async with aclosing(chunks):
        async for chunk in chunks:
            to.write(chunk)
            written += len(chunk)
    return written
