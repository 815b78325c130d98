"""Routes on sandboxes."""

from contextlib import AsyncExitStack
from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import BaseModel

from api.rest.common import Stream, TheService
from treesearch.actions import Action, Observation
from treesearch.records import NodeRecord, SandboxRecord
from treesearch.requests import Rollback
from treesearch.service.files import read_file

router = APIRouter(prefix="/sandboxes", tags=["sandboxes"])


class Sandboxes(BaseModel):
    sandboxes: list[SandboxRecord]


@router.post("/{id}/run")
async def run(service: TheService, id: str, body: Action) -> Observation:
    return await service.sandboxes.run(id, body)


@router.post("/{id}/checkpoint")
async def checkpoint(service: TheService, id: str) -> NodeRecord:
    """Capture the sandbox as a child of the node that it stands on. It keeps running."""
    return await service.sandboxes.checkpoint(id)


@router.post("/{id}/rollback")
async def rollback(service: TheService, id: str, body: Rollback) -> SandboxRecord:
    """Put the sandbox on any node of its tree. If that fails, it is as it was."""
    return await service.sandboxes.rollback(id, body.node)


@router.post("/{id}/pause")
async def pause(service: TheService, id: str) -> SandboxRecord:
    """Capture the sandbox as a node and end its VM. Its next use resumes it."""
    return await service.sandboxes.pause(id)


@router.get("/{id}/files")
async def read_sandbox_file(service: TheService, id: str, path: Annotated[str, Query(min_length=1)]) -> Stream:
    async with AsyncExitStack() as resources:
        guest = await resources.enter_async_context(service.sandboxes.guest(id))
        return await Stream.begin(read_file(guest, path), resources, "application/octet-stream")


@router.get("")
async def list_sandboxes(service: TheService) -> Sandboxes:
    return Sandboxes(sandboxes=service.lineage.sandboxes.all())


@router.get("/{id}")
async def get_sandbox(service: TheService, id: str) -> SandboxRecord:
    return service.lineage.sandboxes.get(id)


@router.delete("/{id}", status_code=204)
async def delete_sandbox(service: TheService, id: str) -> None:
    await service.sandboxes.delete(id)
