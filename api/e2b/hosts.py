"""E2B's nodes, which are hosts here. A field that treesearch does not measure is left out."""

from typing import Literal

from api.dependencies import SERVER_WIDE, VERSION, TheService
from api.e2b.common import Body, Json, control_router
from treesearch.models.records import HostRecord, HostState, HostStatus

router = control_router()
router.dependencies += SERVER_WIDE

_STATUS: dict[HostState, str] = {
    "starting": "connecting",
    "ready": "ready",
    "draining": "draining",
    "drained": "standby",
    "down": "unhealthy",
}


class StatusChange(Body):
    status: Literal["ready", "draining", "standby"]


@router.get("/nodes")
async def list_nodes(service: TheService) -> list[Json]:
    return [_node(host) for host in await service.hosts.all()]


@router.get("/nodes/{id}")
async def get_node(service: TheService, id: str) -> Json:
    return _node(await service.hosts.get(id))


@router.post("/nodes/{id}", status_code=204)
async def change_status(service: TheService, id: str, body: StatusChange) -> None:
    await service.hosts.drain(id, body.status != "ready")


def _node(host: HostRecord) -> Json:
    node: Json = {"id": host.id, "version": VERSION, "status": _STATUS[host.state], "sandboxCount": host.sandboxes}
    return node | ({"metrics": _metrics(host.status)} if host.status else {})


def _metrics(status: HostStatus) -> Json:
    disk = {"usedBytes": status.disk_total_bytes - status.disk_free_bytes, "totalBytes": status.disk_total_bytes}
    return {
        "cpuCount": status.cpus,
        "allocatedCPU": status.allocated_vcpus,
        "allocatedMemoryBytes": status.allocated_bytes,
        "memoryUsedBytes": status.memory_total_bytes - status.memory_available_bytes,
        "memoryTotalBytes": status.memory_total_bytes,
        "disks": [disk],
    }
