"""Routes on the server as a whole."""

from fastapi import APIRouter, Request
from pydantic import BaseModel, Field

from api.dependencies import SERVER_WIDE, VERSION, Caller, Project, TheService
from api.middleware.body import JsonRoute
from treesearch.models.fields import Request as Body
from treesearch.models.records import CheckReport, HostRecord, HostStatus
from treesearch.models.usage import DiskUsage

router = APIRouter(route_class=JsonRoute, tags=["server"])


class Server(HostStatus):
    version: str
    max_forks: int
    runtime: str = Field(description="That of a new tree which names none.")


class Hosts(BaseModel):
    hosts: list[HostRecord]


class UpdateHost(Body):
    draining: bool


class Collected(BaseModel):
    bytes_freed: int


class Upload(BaseModel):
    id: str


@router.post("/uploads")
async def upload(service: TheService, project: Project, request: Request) -> Upload:
    """Any bytes, such as an archive, for one later request to name."""
    return Upload(id=await service.uploads.receive(project, request.stream()))


@router.get("/server")
async def server(service: TheService) -> Server:
    """The server's version, monitor, limits and load."""
    status = await service.hosts.status()
    return Server(**dict(status), version=VERSION, **service.settings.model_dump(include={"max_forks", "runtime"}))


@router.get("/usage")
async def disk_usage(service: TheService, caller: Caller, project: Project) -> DiskUsage:
    """What the caller's project stores. The server's key is told of every project, and of the whole disk."""
    if not caller.server_wide:
        return await service.usage.of_project(project)
    return await service.usage.of_server(None if caller.administers else project)


@router.get("/hosts", dependencies=SERVER_WIDE)
async def hosts(service: TheService) -> Hosts:
    """Each host's load, cache and health."""
    return Hosts(hosts=await service.hosts.all())


@router.patch("/hosts/{id}", dependencies=SERVER_WIDE)
async def update_host(service: TheService, id: str, body: UpdateHost) -> HostRecord:
    """Start moving all work off a cluster's host, or let it take work again."""
    return await service.hosts.drain(id, body.draining)


@router.post("/check", dependencies=SERVER_WIDE)
async def check(service: TheService) -> CheckReport:
    """Hash everything that any node needs."""
    return await service.collector.check()


@router.post("/gc", dependencies=SERVER_WIDE)
async def collect(service: TheService) -> Collected:
    """Free every blob that nothing needs."""
    return Collected(bytes_freed=await service.collector.collect())
