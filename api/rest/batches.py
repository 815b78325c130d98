"""Routes on batches: expands of many parents, streamed."""

from collections.abc import AsyncIterator

from fastapi import APIRouter
from fastapi.responses import StreamingResponse
from pydantic import BaseModel

from api.dependencies import Project, TheService
from api.middleware.body import JsonRoute
from api.rest.common import JSON_LINES, Failure, Resources, as_line, lines_of, outcome
from treesearch.models.records import NodeRecord
from treesearch.models.requests import Batch

router = APIRouter(route_class=JsonRoute, tags=["batches"])


class BatchLine(BaseModel):
    index: int
    node: NodeRecord | None = None
    error: Failure | None = None


@router.post("/batches", responses=lines_of(BatchLine))
async def batch(service: TheService, project: Project, resources: Resources, body: Batch) -> StreamingResponse:
    """Expand any nodes. JSON Lines of `{index, node or error}`, as items finish. Hanging up cancels the rest."""
    results = resources.enter_context(service.expander.batch(project, body))

    async def lines() -> AsyncIterator[bytes]:
        async for index, result in results:
            yield as_line(BatchLine(index=index, **dict(outcome(result))))

    return StreamingResponse(lines(), media_type=JSON_LINES)


@router.delete("/batches/{id}", status_code=204)
async def cancel_batch(service: TheService, project: Project, id: str) -> None:
    """Items that have not finished end with a `cancelled` error."""
    service.expander.cancel(project, id)
