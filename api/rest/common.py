"""What the routes share."""

import json
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from typing import Any

from fastapi.responses import StreamingResponse
from pydantic import BaseModel
from starlette.types import Receive, Scope, Send

from storage.concurrency import uncancellable
from treesearch.errors import TreesearchError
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
    return Made(node=result) if isinstance(result, NodeRecord) else Failed(error=Failure.of(result))


def lines_of(shape: type[BaseModel]) -> dict[int | str, dict[str, Any]]:
    """Describes a reply in JSON Lines."""
    return {200: {"model": shape, "description": "JSON Lines, each of this shape."}}


def as_line(line: BaseModel) -> bytes:
    """Only the fields that it was given."""
    return json.dumps(line.model_dump(include=line.model_fields_set)).encode() + b"\n"


class Stream(StreamingResponse):
    """A streamed reply that owns resources, and gives them up however it ends."""

    def __init__(
        self, chunks: AsyncIterator[bytes], resources: AsyncExitStack, media_type: str, **options: Any
    ) -> None:
        super().__init__(chunks, media_type=media_type, **options)
        self._resources = resources

    @classmethod
    async def begin(cls, chunks: AsyncIterator[bytes], resources: AsyncExitStack, media_type: str) -> "Stream":
        """Waits for the first chunk, so that an early failure still gets its status. Takes the resources over."""
        first = await anext(chunks, b"")

        async def whole() -> AsyncIterator[bytes]:
            yield first
            async for chunk in chunks:
                yield chunk

        return cls(whole(), resources.pop_all(), media_type, headers={"X-Content-Type-Options": "nosniff"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            await uncancellable(self._resources.aclose())
