"""What the page needs beyond the public API. These routes change along with the page, and are no part of that API."""

from typing import Annotated

from fastapi import APIRouter, Query, Response
from fastapi.responses import JSONResponse

from api.dependencies import Caller, NodeId, TheService, TreeId
from api.listing import listing
from treesearch.exports.page_nodes import page_node
from treesearch.models.fields import Finite

router = APIRouter(prefix="/v1/browser", include_in_schema=False)

_JSON = "application/json"


@router.get("/trees")
async def get_overview(service: TheService, caller: Caller, run: str | None = None, after: Finite = 0) -> Response:
    return Response(await service.trees.overview(caller.scope, run, after), media_type=_JSON)


@router.get("/trees/{id}/outline")
async def get_outline(
    service: TheService, id: TreeId, after: Annotated[int | None, Query(ge=0, lt=2**63)] = None
) -> Response:
    return Response(await service.exports.outline(id, after), media_type=_JSON)


@router.get("/trees/{id}/matches")
async def get_matches(service: TheService, id: TreeId, text: Annotated[str, Query(max_length=1000)]) -> Response:
    return JSONResponse(await service.exports.matches(id, text))


@router.get("/nodes/{id}/path")
async def get_path(service: TheService, id: NodeId, count: Annotated[int, Query(ge=1, le=1000)]) -> Response:
    """Its last nodes."""
    return await listing(None, map(page_node, service.nodes.path(id, count)))


@router.get("/nodes/{id}/prunable")
async def get_prunable(service: TheService, id: NodeId) -> Response:
    """The nodes whose snapshots a prune of this one would take."""
    return JSONResponse(sorted(await service.pruner.prunable(id)))
