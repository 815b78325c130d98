"""Moving a file's bytes through envd, in chunks."""

from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable
from typing import Any

from envd.protocol import Disconnected

Call = Callable[..., Awaitable[Any]]

CHUNK = 1 << 20


async def read(call: Call, path: str, user: str | None = None) -> AsyncIterator[bytes]:
    offset = 0
    while True:
        data = field(await call("read", path=path, offset=offset, size=CHUNK, user=user), "data", bytes)
        yield data
        offset += len(data)
        if len(data) < CHUNK:
            return


async def read_small(call: Call, path: str, limit: int, user: str | None = None) -> bytes | None:
    whole = bytearray()
    async for chunk in read(call, path, user):
        whole += chunk
        if len(whole) > limit:
            return None
    return bytes(whole)


async def write(
    call: Call, path: str, chunks: bytes | AsyncIterable[bytes], mode: int | None = None, user: str | None = None
) -> Any:
    unsent, upload = bytearray(), None
    async for chunk in _once(chunks) if isinstance(chunks, bytes) else chunks:
        unsent += chunk
        while len(unsent) > CHUNK:
            reply = await call("write", path=path, data=bytes(unsent[:CHUNK]), upload=upload, last=False, user=user)
            upload = field(reply, "upload", int)
            del unsent[:CHUNK]
    return await call("write", path=path, data=bytes(unsent), upload=upload, mode=mode, user=user)


def field(reply: Any, name: str, kind: type) -> Any:
    if isinstance(reply, dict) and isinstance(reply.get(name), kind):
        return reply[name]
    raise Disconnected("envd's reply is malformed")


async def _once(data: bytes) -> AsyncIterator[bytes]:
    yield data
