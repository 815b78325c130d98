"""Routes on nodes."""

from typing import Annotated

from fastapi import APIRouter, Query, Response
from pydantic import BaseModel

from api.dependencies import Caller, NodeId, Project, TheService
from api.listing import listing
from api.middleware.body import JsonRoute
from api.rest.common import Failed, Made, Resources, outcome, stream
from api.rest.sandboxes import FilePath, Sandboxes
from treesearch.models.actions import GuestPath
from treesearch.models.grading import Grade, Grader
from treesearch.models.records import Diff, NodeRecord, Pruned
from treesearch.models.requests import Backup, Expand, Forks, Link, PruneNode, TakeLease, UpdateNode, Warm

router = APIRouter(route_class=JsonRoute, tags=["nodes"])

_Paths = Annotated[list[GuestPath] | None, Query(max_length=1000)]


class Results(BaseModel):
    results: list[Made | Failed]


class Nodes(BaseModel):
    nodes: list[NodeRecord]


class NodeIds(BaseModel):
    ids: list[str]


class Lease(BaseModel):
    id: str


@router.post("/nodes/{id}/expand", response_model=Results)
async def expand(service: TheService, id: NodeId, body: Expand) -> Response:
    """Fork the node once per action, run each, and capture each as a child. Hanging up cancels those with no key."""
    return await listing("results", map(outcome, await service.expander.expand(id, body.actions)))


@router.get("/nodes")
async def node_ids(service: TheService, project: Project, prefix: Annotated[str, Query(min_length=1)]) -> NodeIds:
    """The first ten ids that start with `prefix`."""
    return NodeIds(ids=service.projects.node_ids(project, prefix.lower(), 10))


@router.get("/nodes/{id}")
async def get_node(service: TheService, id: NodeId) -> NodeRecord:
    """With its scores as they are now."""
    return service.nodes.get(id)


@router.post("/nodes/{id}/branch")
async def branch(service: TheService, _: Project, id: NodeId, body: Forks) -> Sandboxes:
    """Fork the node into live sandboxes: all of them, or none. Hanging up cancels it."""
    return Sandboxes(sandboxes=await service.sandboxes.branch(id, body.count, body.private, body.key))


@router.post("/nodes/{id}/warm", status_code=204)
async def warm(service: TheService, id: NodeId, body: Warm) -> None:
    """Start forks ahead of the actions that they will run."""
    await service.expander.warm(id, body.count, body.up_to)


@router.post("/nodes/{id}/prune")
async def prune(service: TheService, id: NodeId, body: PruneNode) -> Pruned:
    """Free a subtree's snapshots. Pinned nodes, and sandboxes' current nodes, are kept."""
    return await service.pruner.prune_node(id, body)


@router.get("/nodes/{id}/files")
async def read_node_file(service: TheService, resources: Resources, id: NodeId, path: FilePath) -> Response:
    """A file's bytes. It makes no node."""
    guest = await resources.enter_async_context(service.nodes.fork(id))
    return await stream(guest.files.read(path))


@router.get("/nodes/{id}/children", response_model=Nodes)
async def children(service: TheService, id: NodeId) -> Response:
    """Oldest first, pruned ones too."""
    return await listing("nodes", service.nodes.children(id))


@router.get("/nodes/{id}/path", response_model=Nodes)
async def path(service: TheService, id: NodeId, requests: bool = True) -> Response:
    """From the tree's origin down to the node. Without `requests`, an agent's calls are left out."""
    return await listing("nodes", service.nodes.path(id, requests=requests))


@router.patch("/nodes/{id}")
async def update_node(service: TheService, id: NodeId, body: UpdateNode) -> NodeRecord:
    """Set its scores and marks. Only the fields that are sent change."""
    return await service.scores.update(id, body)


@router.post("/nodes/{id}/leases")
async def take_lease(service: TheService, id: NodeId, body: TakeLease) -> Lease:
    """Count a pending visit on the node and all above it, for virtual loss."""
    return Lease(id=service.scores.lease(id, body.seconds))


@router.delete("/leases/{id}", status_code=204)
async def end_lease(service: TheService, project: Project, id: str) -> None:
    """End a lease without a visit. One that has ended already is no error."""
    service.scores.end_lease(project, id)


@router.post("/nodes/{id}/backup")
async def backup(service: TheService, id: NodeId, body: Backup) -> NodeRecord:
    """Add a visit with a value to the node and all above it, atomically."""
    return await service.scores.backup(id, body)


@router.post("/nodes/{id}/link")
async def link(service: TheService, caller: Caller, id: NodeId, body: Link) -> NodeRecord:
    """Declare the node the same state as another."""
    if body.to is not None:
        service.projects.require_node(caller.scope, body.to)
        return await service.scores.link(id, body.to)
    key = await service.nodes.hash_files(id, body.paths or []) if body.key is None else body.key
    return await service.scores.link_by_key(id, key)


@router.post("/nodes/{id}/grade")
async def grade(service: TheService, id: NodeId, body: Grader) -> Grade:
    """Run a grader in a fork of the node or, in clean mode, of a trusted ancestor. It makes no node."""
    return await service.nodes.grade(id, body)


@router.get("/nodes/{id}/diff")
async def diff(
    service: TheService, caller: Caller, id: NodeId, against: str | None = None, path: _Paths = None
) -> Diff:
    """What changed from `against`, by default the parent, to the node. It makes no node."""
    if against:
        service.projects.require_node(caller.scope, against)
    return await service.nodes.diff(id, against, path or [])
