"""Routes on sandboxes."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel, Field

from api.dependencies import Caller, Project, SandboxId, TheService
from api.listing import listing
from api.middleware.body import JsonRoute
from api.rest.common import Resources, stream
from treesearch.errors import Forbidden
from treesearch.models import fields
from treesearch.models.actions import Action, Observation
from treesearch.models.lifetime import Lifetime, SandboxOptions, Snapshot
from treesearch.models.network import Network
from treesearch.models.records import NodeRecord, SandboxRecord
from treesearch.models.requests import Forks, Private, Rollback, StartKey
from treesearch.sandboxes import SandboxRow, SandboxSpec
from treesearch.sandboxes.files import write_file

router = APIRouter(route_class=JsonRoute, tags=["sandboxes"])

FilePath = Annotated[str, Query(min_length=1)]
_User = Annotated[str | None, Query(description="Root does the work for this user, whose home `~` is.")]


class Sandboxes(BaseModel):
    sandboxes: list[SandboxRecord]


class Snapshots(BaseModel):
    snapshots: list[Snapshot]


class Start(SandboxOptions):
    source: fields.Name = Field("base", description="A template, a snapshot or a node.")
    runtime: fields.RuntimeName | None = Field(None, description="For a template; the server's default unless given.")
    network: Network | bool | None = Field(None, description="That of its tree unless given.")
    private: Private = None
    key: StartKey = None


class TakeSnapshot(fields.Request):
    name: fields.Name | None = Field(None, description="The id of its node unless given. A name in use moves.")


@router.post("/sandboxes")
async def start(service: TheService, project: Project, body: Start) -> SandboxRecord:
    """Start a sandbox. One from a template gets a new tree, which goes when nothing needs it any more."""
    options = SandboxOptions(**body.model_dump(exclude={"source", "runtime", "network", "private", "key"}))
    network = Network() if body.network is True else body.network
    spec = SandboxSpec(project=project, source=body.source, options=options, network=network, private=body.private)
    spec.key, spec.runtime = body.key, body.runtime
    spec.request = f"start {body.source} {spec.is_private}{f' {body.runtime}' if body.runtime else ''}"
    return (await service.sandboxes.create(spec)).record()


@router.post("/sandboxes/{id}/run")
async def run(service: TheService, id: SandboxId, body: Action) -> Observation:
    """Do an action in the sandbox. It makes no node."""
    return await service.sandboxes.run(id, body)


@router.post("/sandboxes/{id}/checkpoint")
async def checkpoint(service: TheService, id: SandboxId) -> NodeRecord:
    """Capture the sandbox as a child of its current node. It keeps running."""
    return await service.sandboxes.checkpoint(id)


@router.post("/sandboxes/{id}/rollback")
async def rollback(service: TheService, caller: Caller, id: SandboxId, body: Rollback) -> SandboxRecord:
    """Put the sandbox on any node of its tree. If that fails, it is as it was."""
    service.projects.require_node(caller.scope, body.node)
    return await service.sandboxes.rollback(id, body.node)


@router.post("/sandboxes/{id}/pause")
async def pause(service: TheService, id: SandboxId) -> SandboxRecord:
    """Capture the sandbox as a node and end its VM. Its next use resumes it."""
    return await service.sandboxes.pause(id)


@router.post("/sandboxes/{id}/resume")
async def resume(service: TheService, id: SandboxId) -> SandboxRecord:
    """Let a paused sandbox run again."""
    return (await service.sandboxes.resume(id)).record()


@router.patch("/sandboxes/{id}")
async def update_sandbox(service: TheService, id: SandboxId, body: Lifetime) -> SandboxRecord:
    """Only the fields that are sent change. A new timeout counts from now, and null means none."""
    return await service.sandboxes.update(id, **body.model_dump(exclude_unset=True))


@router.post("/sandboxes/{id}/fork")
async def fork(service: TheService, id: SandboxId, body: Forks) -> Sandboxes:
    """Capture the sandbox once and start copies of it: all of them, or none."""
    return Sandboxes(sandboxes=await service.sandboxes.fork(id, body.count, body.key, body.private))


@router.post("/sandboxes/{id}/snapshots")
async def take_snapshot(service: TheService, id: SandboxId, body: TakeSnapshot) -> Snapshot:
    """Capture the sandbox under a name that others can start from. No prune takes the node."""
    return await service.sandboxes.snapshots.take(id, body.name)


@router.get("/snapshots")
async def list_snapshots(service: TheService, caller: Caller, project: Project) -> Snapshots:
    """Oldest first."""
    snapshots = service.sandboxes.snapshots.all(project)
    if caller.read_only:
        told = {row.id: row.read_only_id for row in service.sandboxes.of_project(project)}
        snapshots = [each.model_copy(update={"sandbox": told.get(each.sandbox, each.sandbox)}) for each in snapshots]
    return Snapshots(snapshots=snapshots)


@router.delete("/snapshots/{name:path}", status_code=204)
async def delete_snapshot(service: TheService, project: Project, name: str) -> None:
    """Free the name, and let prunes take its node."""
    await service.sandboxes.snapshots.delete(project, name)


@router.get("/sandboxes/{id}/files")
async def read_sandbox_file(
    service: TheService, caller: Caller, resources: Resources, id: SandboxId, path: FilePath, user: _User = None
) -> Response:
    """A file's bytes. A read-only key leaves a paused sandbox paused, and reads its node."""
    if user and caller.read_only:
        raise Forbidden("a read-only key reads as the template's user; leave `user` out")
    open_guest = service.sandboxes.guest_or_fork if caller.read_only else service.sandboxes.guest
    guest = await resources.enter_async_context(open_guest(id))
    path = (await guest.identify(user)).resolve(path) if user else path
    return await stream(guest.files.read(path, "root" if user else None))


@router.put("/sandboxes/{id}/files", status_code=204)
async def write_sandbox_file(
    request: Request, service: TheService, id: SandboxId, path: FilePath, user: _User = None
) -> None:
    """Write the body as a file, along with its folders. The file is replaced only once all has arrived."""
    async with service.sandboxes.guest(id) as guest:
        path = (await guest.identify(user)).resolve(path) if user else path
        await write_file(guest, service.sandboxes.history(id, guest), path, request.stream(), user)


@router.get("/sandboxes", response_model=Sandboxes)
async def list_sandboxes(service: TheService, caller: Caller, project: Project) -> Response:
    """Running and paused, oldest first."""
    return await listing("sandboxes", (_as_told(row, caller) for row in service.sandboxes.of_project(project)))


@router.get("/sandboxes/{id}")
async def get_sandbox(request: Request, service: TheService, caller: Caller, id: SandboxId) -> SandboxRecord:
    """It leaves a paused one paused."""
    return _as_told(service.sandboxes.get(id), caller).model_copy(update={"id": request.path_params["id"]})


@router.delete("/sandboxes/{id}", status_code=204)
async def delete_sandbox(service: TheService, id: SandboxId) -> None:
    """Whatever it did since its last node is gone."""
    await service.sandboxes.delete(id)


def _as_told(row: SandboxRow, caller: Caller) -> SandboxRecord:
    """A read-only caller learns nothing that opens a port."""
    return row.record().model_copy(update={"id": row.read_only_id, "traffic_token": None} if caller.read_only else {})
