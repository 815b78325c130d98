"""A tree as training data, as a graph or as a page."""

from collections.abc import AsyncIterator, Iterator
from typing import Annotated

from fastapi import APIRouter, Query, Response

from api.dependencies import TheService
from api.rest.common import JSON_LINES, Resources, stream
from api.web import offline
from storage.concurrency import in_thread
from treesearch.exports.exporter import Export

router = APIRouter(tags=["trees"])

_CHUNK = 256 << 10
_MEDIA_TYPES = {"graphml": "application/graphml+xml", "dot": "text/vnd.graphviz", "html": "text/html"}


@router.get("/trees/{id}/export")
async def export(service: TheService, resources: Resources, id: str, request: Annotated[Export, Query()]) -> Response:
    """The tree as it is at this moment, streamed."""
    text = await resources.enter_async_context(service.exports.open(id, request))
    chunks = _chunks(offline.page(text) if request.format == "html" else text)
    return await stream(chunks, _MEDIA_TYPES.get(request.format, JSON_LINES))


async def _chunks(pieces: Iterator[str]) -> AsyncIterator[bytes]:
    def gather() -> bytes:
        chunk = bytearray()
        for piece in pieces:
            chunk += piece.encode()
            if len(chunk) >= _CHUNK:
                break
        return bytes(chunk)

    while chunk := await in_thread(gather):
        yield chunk
