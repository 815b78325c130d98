"""Reading and writing a guest's files."""

import hashlib
from collections.abc import AsyncGenerator, AsyncIterable
from contextlib import suppress
from typing import Any

from treesearch.context import Guest
from treesearch.errors import NotFound
from treesearch.guest import transfers
from treesearch.worker.error_mapping import translating


async def read_file(guest: Guest, path: str, user: str | None = None) -> AsyncGenerator[bytes]:
    """In chunks, of which there is always a first."""
    with translating():
        async for chunk in transfers.read(guest.call, path, user):
            yield chunk


async def read_small_file(guest: Guest, path: str, limit: int, user: str | None = None) -> bytes | None:
    """None if it is over the limit."""
    with translating():
        return await transfers.read_small(guest.call, path, limit, user)


async def write_file(
    guest: Guest, path: str, chunks: bytes | AsyncIterable[bytes], mode: int | None = None, user: str | None = None
) -> Any:
    """Makes its folders, and replaces the file only once all has arrived. Returns envd's entry for it, unchecked."""
    with translating():
        return await transfers.write(guest.call, path, chunks, mode, user)


async def hash_files(guest: Guest, paths: list[str]) -> str:
    """A key that is equal where these files are. A missing file is a state like any other."""
    whole = hashlib.sha256()
    for path in sorted(set(paths)):
        one = hashlib.sha256()
        with suppress(NotFound):
            async for chunk in read_file(guest, path):
                one.update(chunk)
            one.update(b"exists")
        whole.update(path.encode() + b"\0" + one.digest())
    return whole.hexdigest()
