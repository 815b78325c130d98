"""Routes on batches: expands of many parents, streamed."""

import json
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack

from fastapi import APIRouter

from api.rest.common import Stream, TheService, outcome
from treesearch.requests import Batch

router = APIRouter(tags=["batches"])


@router.post("/batches")
async def batch(service: TheService, body: Batch) -> Stream:
    """JSON Lines of `{index, node}` or `{index, error}`, as items finish. Hanging up cancels what is left."""
    resources = AsyncExitStack()
    results = resources.enter_context(service.expanding.batch(body))

    async def lines() -> AsyncIterator[bytes]:
        async for index, result in results:
            yield json.dumps({"index": index, **outcome(result).model_dump()}).encode() + b"\n"

    return Stream(lines(), resources, "application/x-ndjson")


@router.delete("/batches/{id}", status_code=204)
async def cancel_batch(service: TheService, id: str) -> None:
    """Items that have not finished end with a `cancelled` error."""
    service.expanding.cancel(id)
