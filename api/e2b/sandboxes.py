"""E2B's routes on sandboxes."""

from fastapi import Response
from pydantic import Field

from api.e2b.common import Body, Json, control_router, moment
from api.rest.common import TheService
from treesearch.lifetime import Labels, SandboxOptions, Seconds, Variables
from treesearch.lineage.sandboxes import Entry, Plan

ENVD_VERSION = "0.6.4"

router = control_router()


class AutoResume(Body):
    enabled: bool = False


class Traffic(Body):
    allow_public_traffic: bool | None = None


class Create(Body):
    template: str = Field("base", alias="templateID")
    timeout: Seconds = 300
    metadata: Labels | None = None
    env_vars: Variables | None = None
    auto_resume: AutoResume = AutoResume()
    network: Traffic = Traffic()


@router.post("/sandboxes", status_code=201)
@router.post("/v2/sandboxes", status_code=201)
async def create(service: TheService, body: Create) -> Json:
    options = SandboxOptions(
        timeout=body.timeout,
        auto_resume=body.auto_resume.enabled,
        metadata=body.metadata or {},
        env=body.env_vars or {},
    )
    plan = Plan(source=body.template, options=options, private=body.network.allow_public_traffic is False)
    return _handle(await service.sandboxes.create(plan))


@router.post("/sandboxes/{id}/connect")
@router.post("/v2/sandboxes/{id}/connect")
async def connect(service: TheService, id: str) -> Json:
    await service.sandboxes.resume(id)
    return _handle(service.lineage.sandboxes.entry(id))


@router.get("/sandboxes/{id}")
async def info(service: TheService, id: str) -> Json:
    entry = service.lineage.sandboxes.entry(id)
    shape = service.lineage.nodes.manifest(entry.node).shape
    return _handle(entry) | {
        "startedAt": moment(entry.since),
        "endAt": moment(entry.expires or entry.since),
        "cpuCount": shape.vcpus,
        "memoryMB": shape.memory_mib,
        "diskSizeMB": shape.disk_mib,
        "state": "paused" if entry.resting else "running",
        "pausedRetentionSeconds": None,
        "expiresAt": None,
        "metadata": entry.options.metadata,
    }


@router.post("/sandboxes/{id}/pause")
async def pause(service: TheService, id: str) -> Response:
    await service.sandboxes.pause(id)
    return Response(status_code=204)


@router.delete("/sandboxes/{id}", status_code=204)
async def kill(service: TheService, id: str) -> None:
    await service.sandboxes.delete(id)


def _handle(entry: Entry) -> Json:
    return {
        "templateID": entry.source,
        "sandboxID": entry.id,
        "clientID": "treesearch",
        "envdVersion": ENVD_VERSION,
        "envdAccessToken": entry.token,
        "trafficAccessToken": entry.traffic_token,
    }
