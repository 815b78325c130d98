"""Routes on trees. Wherever one takes an id, a name will do."""

from collections.abc import AsyncIterator, Iterator
from typing import Annotated, Any

from fastapi import APIRouter, Query, Response
from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from api.dependencies import Caller, Project, TheService, TreeId
from api.listing import listing
from api.middleware.body import JsonRoute
from api.rest.common import JSON_LINES, LogLine, Resources, lines_of, logging_reply, stream
from api.web import page
from storage.concurrency import in_thread
from treesearch.errors import InvalidRequest
from treesearch.exports.exporter import Export
from treesearch.models.records import Event, NodeRecord, Pruned, TreeRecord
from treesearch.models.requests import OpenTree, PruneTree, Regrade, TrainerState, UpdateTree
from treesearch.service import Service

router = APIRouter(route_class=JsonRoute, prefix="/trees", tags=["trees"])

Cursor = Annotated[int, Query(ge=0, lt=2**63)]
Limit = Annotated[int, Query(ge=1, le=10_000)]
_OBJECT = TypeAdapter(dict[str, Any])
_CHUNK = 256 << 10
_MEDIA_TYPES = {"graphml": "application/graphml+xml", "dot": "text/vnd.graphviz", "html": "text/html"}


class Tree(TreeRecord):
    root_node: NodeRecord


class OpenLine(LogLine):
    """The last has `tree` or `error`."""

    tree: Tree | None = None


class Trees(BaseModel):
    trees: list[TreeRecord]


class Page(BaseModel):
    nodes: list[NodeRecord]
    next: int | None = Field(description="The `after` of the next page, or null at the end.")


class Events(BaseModel):
    events: list[Event]


class Version(BaseModel):
    version: int


def with_root(service: Service, tree: TreeRecord) -> Tree:
    return Tree(**dict(tree), root_node=service.nodes.get(tree.root))


@router.post("")
async def open_tree(service: TheService, project: Project, body: OpenTree) -> Tree:
    """Make a tree, or open the one of that name."""
    return with_root(service, await service.trees.open(project, body))


@router.post("/open", responses=lines_of(OpenLine))
async def open_tree_with_log(service: TheService, project: Project, resources: Resources, body: OpenTree) -> Response:
    """The same, as JSON Lines: a `{log}` for each step in preparing its template, then one `{tree}` or `{error}`."""
    return logging_reply(
        resources,
        lambda log: service.trees.open_in_background(project, body, log),
        lambda tree: OpenLine(tree=with_root(service, tree)),
    )


@router.get("", response_model=Trees)
async def list_trees(
    service: TheService,
    caller: Caller,
    name: str | None = None,
    run: Annotated[str | None, Query(description="Only those whose metadata has this as `run`.")] = None,
    metadata: Annotated[str, Query(description="A JSON object. Only those whose metadata has all its entries.")] = "{}",
) -> Response:
    """Those in the repository too."""
    try:
        wanted = _OBJECT.validate_json(metadata) | ({} if run is None else {"run": run})
    except ValidationError:
        raise InvalidRequest('metadata must be a JSON object, such as {"model": "small"}') from None
    scope = caller.scope
    found = await service.trees.all(scope.project, name, wanted)
    return await listing("trees", await found.where(scope.lists) if scope.limited else found)


@router.get("/{id}")
async def get_tree(service: TheService, id: TreeId) -> Tree:
    """With its root node."""
    return with_root(service, service.trees.get(id))


@router.patch("/{id}")
async def update_tree(service: TheService, id: TreeId, body: UpdateTree) -> Tree:
    """Replace its budget or its network, merge metadata, or add cost."""
    return with_root(service, await service.trees.update(id, body))


@router.delete("/{id}")
async def delete_tree(service: TheService, id: TreeId) -> Pruned:
    """For good: its records, and its pinned nodes too."""
    return await service.collector.delete_tree(id)


@router.get("/{id}/nodes")
async def list_nodes(service: TheService, id: TreeId, after: Cursor = 0, limit: Limit = 500) -> Page:
    """A page of them, oldest first. It ends at `limit` nodes, or once it holds 4 MiB."""
    nodes, following = service.trees.nodes(id, after, limit)
    return Page(nodes=nodes, next=following)


@router.get("/{id}/events", response_model=Events)
async def events(
    service: TheService,
    id: TreeId,
    after: Cursor = 0,
    limit: Limit = 1000,
    wait: Annotated[float, Query(ge=0, le=60)] = 0,
) -> Response:
    """Those past the cursor `after`. If there are none, waits up to `wait` seconds for one."""
    return await listing("events", await service.trees.events(id, after, limit, wait))


@router.get("/{id}/state")
async def load_state(service: TheService, id: TreeId) -> TrainerState:
    """The trainer's own state, and its version."""
    return service.trees.load_state(id)


@router.put("/{id}/state")
async def save_state(service: TheService, id: TreeId, body: TrainerState) -> Version:
    """Replace the trainer's own state, if it is still at that version."""
    return Version(version=await service.trees.save_state(id, body))


@router.post("/{id}/regrade", status_code=204)
async def regrade_tree(service: TheService, id: TreeId, body: Regrade) -> None:
    """Replace one score throughout. For `reward`, visits and values are worked out again from the new estimates."""
    await service.scores.regrade(id, body)


@router.post("/{id}/prune")
async def prune_tree(service: TheService, caller: Caller, id: TreeId, body: PruneTree) -> Pruned:
    """By one of `keep_best`, `reroot` and `max_bytes`."""
    if body.reroot is not None:
        service.projects.require_node(caller.scope, body.reroot)
    return await service.pruner.prune_tree(id, body)


@router.get("/{id}/export")
async def export(
    service: TheService, caller: Caller, resources: Resources, id: TreeId, request: Annotated[Export, Query()]
) -> Response:
    """The tree as it is at this moment, streamed."""
    request.group = [await service.projects.resolve_tree(caller.scope, other) for other in request.group]
    text = await resources.enter_async_context(service.exports.open(id, request))
    chunks = _chunks(page.offline(text) if request.format == "html" else text)
    return await stream(chunks, _MEDIA_TYPES.get(request.format, JSON_LINES))


async def _chunks(pieces: Iterator[str]) -> AsyncIterator[bytes]:
    def gather() -> bytes:
        chunk = bytearray()
        for piece in pieces:
            chunk += piece.encode()
            if len(chunk) >= _CHUNK:
                break
        return bytes(chunk)

    while chunk := await in_thread(gather):
        yield chunk
