"""Reading a guest's files."""

import hashlib
from collections.abc import AsyncIterator
from contextlib import suppress

from treesearch.errors import GuestDied, NotFound
from treesearch.service.context import Guest

CHUNK = 1 << 20


async def read_file(guest: Guest, path: str, user: str | None = None) -> AsyncIterator[bytes]:
    """In chunks, of which there is always a first."""
    offset = 0
    while True:
        reply = await guest.call("read", path=path, offset=offset, size=CHUNK, user=user)
        data = reply.get("data") if isinstance(reply, dict) else None
        if not isinstance(data, bytes):
            raise GuestDied("envd's reply is malformed")
        yield data
        offset += len(data)
        if len(data) < CHUNK:
            return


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
