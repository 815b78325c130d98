"""The route that grades a node."""

from fastapi import APIRouter

from api.rest.common import TheService
from treesearch.models.grading import Grade, Grader

router = APIRouter(tags=["nodes"])


@router.post("/nodes/{id}/grade")
async def grade(service: TheService, id: str, body: Grader) -> Grade:
    """Run a grader in a fork of the node or, in clean mode, of a trusted ancestor. It makes no node."""
    return await service.nodes.grade(id, body)
