"""What the routes share."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, suppress
from typing import Annotated, Any, TypeVar

from fastapi import Depends
from fastapi.responses import StreamingResponse
from pydantic import BaseModel

from treesearch.errors import Cancelled, NodePruned, NotFound, TreesearchError
from treesearch.models.fields import EncodedJson
from treesearch.models.records import NodeRecord

JSON_LINES = "application/x-ndjson"
_HEARTBEAT = 15

T = TypeVar("T")


class Failure(BaseModel):
    code: int
    type: str
    message: str

    @classmethod
    def of(cls, error: TreesearchError) -> "Failure":
        return cls(**error.to_json())


class LogLine(BaseModel):
    """One with nothing keeps a proxy from giving up on a quiet step."""

    log: str | None = None
    error: Failure | None = None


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


def logging_reply(
    resources: AsyncExitStack,
    start: Callable[[Callable[[str], None]], asyncio.Task[T | TreesearchError]],
    last_line: Callable[[T], BaseModel],
) -> StreamingResponse:
    """JSON Lines of what a task logs, and then of how it ended. Hanging up cancels the task."""
    logged: asyncio.Queue[str | None] = asyncio.Queue()
    task = start(logged.put_nowait)
    task.add_done_callback(lambda _: logged.put_nowait(None))

    async def lines() -> AsyncIterator[bytes]:
        while not (task.done() and logged.empty()):
            try:
                if (line := await asyncio.wait_for(logged.get(), _HEARTBEAT)) is not None:
                    yield as_line(LogLine(log=line))
            except TimeoutError:
                yield as_line(LogLine())
        end = Cancelled("the server is stopping; try again later") if task.cancelled() else task.result()
        yield as_line(LogLine(error=Failure.of(end)) if isinstance(end, TreesearchError) else last_line(end))

    resources.push_async_callback(asyncio.wait, [task])
    resources.callback(task.cancel)
    return StreamingResponse(lines(), media_type=JSON_LINES)


async def stream(chunks: AsyncIterator[bytes], media_type: str = "application/octet-stream") -> StreamingResponse:
    """Waits for the first chunk, so that an early failure still gets its status."""
    first = await anext(chunks, b"")

    async def whole() -> AsyncIterator[bytes]:
        yield first
        async for chunk in chunks:
            yield chunk

    return StreamingResponse(whole(), media_type=media_type, headers={"X-Content-Type-Options": "nosniff"})
