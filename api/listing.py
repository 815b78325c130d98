"""A list that is sent whole, however long it is, without being held or holding up the event loop."""

from collections.abc import AsyncIterator, Iterable, Mapping

from fastapi import Response
from fastapi.responses import StreamingResponse
from pydantic_core import to_json

from storage.concurrency import paced

_CHUNK = 256 << 10
_JSON = "application/json"


async def listing(name: str | None, items: Iterable[object], headers: Mapping[str, str] | None = None) -> Response:
    """`{name: [...]}`, or the bare list. A short one has its length. A long one that fails midway is cut off."""

    async def chunks() -> AsyncIterator[bytes]:
        chunk = bytearray(f'{{"{name}":['.encode() if name else b"[")
        async for at, item in paced(enumerate(items)):
            chunk += b"," * bool(at) + to_json(item, inf_nan_mode="null")
            if len(chunk) >= _CHUNK:
                yield bytes(chunk)
                chunk.clear()
        yield bytes(chunk + (b"]}" if name else b"]"))

    async def whole() -> AsyncIterator[bytes]:
        yield first
        async for chunk in rest:
            yield chunk

    if len(first := await anext(rest := chunks())) < _CHUNK:
        return Response(first, headers=headers, media_type=_JSON)
    return StreamingResponse(whole(), headers=headers, media_type=_JSON)
