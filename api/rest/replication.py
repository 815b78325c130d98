"""Routes that take work elsewhere: to the repository, and into and out of files."""

from pathlib import Path

from fastapi import APIRouter
from fastapi.responses import StreamingResponse
from pydantic import Field

from api.dependencies import NodeId, Project, TheService, TreeId
from api.middleware.body import JsonRoute
from api.rest.common import Resources
from api.rest.trees import Tree, with_root
from treesearch.local_files import read_chunks
from treesearch.models.fields import Finite, Key, Name, Request
from treesearch.models.records import NodeRecord

router = APIRouter(route_class=JsonRoute, tags=["transfer"])


class WaitUploaded(Request):
    wait: Finite = Field(300, ge=0, le=86400, description="Seconds.")


class LoadTree(Request):
    upload: Key = Field(description="From POST /v1/uploads.")
    name: Name | None = Field(None, description="The name that it was saved with, unless given.")


@router.post("/nodes/{id}/upload")
async def wait_uploaded(service: TheService, id: NodeId, body: WaitUploaded) -> NodeRecord:
    """Reply once the repository has the node, all that it needs, and its tree's records as they are now."""
    return await service.nodes.wait_uploaded(id, body.wait)


@router.get("/nodes/{id}/image")
async def save_image(service: TheService, resources: Resources, id: NodeId) -> StreamingResponse:
    """The node's disk as an overlaybd image: an OCI layout in a tar."""
    return _send(resources, await resources.enter_async_context(service.archives.image(id)), "application/x-tar")


@router.get("/trees/{id}/archive")
async def save_tree(service: TheService, resources: Resources, id: TreeId) -> StreamingResponse:
    """The tree as one file, with its template and every snapshot."""
    archive = service.archives.archive(id)
    return _send(resources, await resources.enter_async_context(archive), "application/zstd")


@router.post("/trees/load")
async def load_tree(service: TheService, project: Project, body: LoadTree) -> Tree:
    """Add the tree in an uploaded archive."""
    with service.uploads.take(project, body.upload) as archive:
        tree = await service.archives.import_tree(project, archive, body.name)
    return with_root(service, tree)


def _send(resources: Resources, path: Path, media_type: str) -> StreamingResponse:
    chunks = read_chunks(resources.enter_context(path.open("rb")))  # Starlette reads each in a thread.
    return StreamingResponse(chunks, media_type=media_type, headers={"Content-Length": str(path.stat().st_size)})
