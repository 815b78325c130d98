"""The route that compares two nodes."""

from typing import Annotated

from fastapi import APIRouter, Query

from api.rest.common import TheService
from treesearch.models.actions import GuestPath
from treesearch.models.diffs import Diff

router = APIRouter(tags=["nodes"])


@router.get("/nodes/{id}/diff")
async def diff(
    service: TheService,
    id: str,
    against: str | None = None,
    path: Annotated[list[GuestPath] | None, Query(max_length=1000)] = None,
) -> Diff:
    """What changed from `against`, by default the parent, to the node. It makes no node."""
    return await service.nodes.diff(id, against, path or [])
