"""What the routes share."""

import json
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, suppress
from typing import Annotated, Any

from fastapi import Depends
from fastapi.responses import StreamingResponse
from pydantic import BaseModel

from treesearch.errors import NodePruned, NotFound, TreesearchError
from treesearch.models.fields import EncodedJson
from treesearch.models.records import NodeRecord

JSON_LINES = "application/x-ndjson"


class Failure(BaseModel):
    code: int
    type: str
    message: str

    @classmethod
    def of(cls, error: TreesearchError) -> "Failure":
        return cls(**error.to_json())


class Made(BaseModel):
    node: NodeRecord


class Failed(BaseModel):
    error: Failure


def outcome(result: NodeRecord | TreesearchError) -> Made | Failed:
    if not isinstance(result, NodeRecord):
        return Failed(error=Failure.of(result))
    if isinstance(result.metadata, EncodedJson):
        result = result.model_copy(update={"metadata": json.loads(result.metadata)})
    return Made(node=result)


def lines_of(shape: type[BaseModel]) -> dict[int | str, dict[str, Any]]:
    """Describes a reply in JSON Lines."""
    return {200: {"model": shape, "description": "JSON Lines, each of this shape."}}


def as_line(line: BaseModel) -> bytes:
    """Only the fields that it was given."""
    return json.dumps(line.model_dump(include=line.model_fields_set)).encode() + b"\n"


async def _resources() -> AsyncIterator[AsyncExitStack]:
    async with AsyncExitStack() as resources:
        yield resources
        # The reply is whole. An error now would only close the connection, under the caller's next request.
        with suppress(NodePruned, NotFound):
            await resources.aclose()


Resources = Annotated[AsyncExitStack, Depends(_resources)]
"""What a streamed reply needs. It is given up once the reply has ended, however that comes about."""


async def stream(chunks: AsyncIterator[bytes], media_type: str = "application/octet-stream") -> StreamingResponse:
    """Waits for the first chunk, so that an early failure still gets its status."""
    first = await anext(chunks, b"")

    async def whole() -> AsyncIterator[bytes]:
        yield first
        async for chunk in chunks:
            yield chunk

    return StreamingResponse(whole(), media_type=media_type, headers={"X-Content-Type-Options": "nosniff"})
