"""E2B's routes on sandboxes and snapshots."""

from datetime import UTC, datetime
from typing import Annotated
from urllib.parse import parse_qsl, unquote

from fastapi import Header, Query, Response

from api.dependencies import Project, SandboxId, TheService
from api.e2b import template_names
from api.e2b.common import Json, Paged, control_router, iso_time, unsupported, untagged
from api.e2b.requests import Connect, CreateSandbox, CreateSnapshot, Egress, Fork, Retention, Timeout
from api.listing import listing
from storage.concurrency import paced
from treesearch.builds.builtin import CODE_INTERPRETER
from treesearch.errors import Incompatible, InvalidRequest
from treesearch.models.lifetime import Snapshot
from treesearch.sandboxes import SandboxRow
from treesearch.service import Service

ENVD_VERSION = "0.6.4"
"""The release of E2B's envd whose behaviour the data routes match. The SDKs gate features on it."""
_MCP_TEMPLATE = "mcp-gateway"
"""What the SDKs ask for when given `mcp` and no template. They start the gateway themselves, as a command."""
_NEVER = 4102444800  # E2B's records have no way to say that a sandbox has no time to live.

router = control_router()


@router.post("/sandboxes", status_code=201)
@router.post("/v2/sandboxes", status_code=201)
async def create(
    service: TheService, project: Project, body: CreateSandbox, idempotency_key: Annotated[str | None, Header()] = None
) -> Json:
    spec = body.spec(project, service.settings.network, idempotency_key)
    spec.source = template_names.resolve(service.templates[project], spec.source)
    if spec.source == _MCP_TEMPLATE and not _exists(service, project, _MCP_TEMPLATE):
        raise unsupported("MCP with E2B's own template; name one of yours that has the program `mcp-gateway`")
    if spec.source == CODE_INTERPRETER:
        await service.templates.builtin.ensure_code_interpreter(project)
    return _with_tokens(await service.sandboxes.create(spec, **body.hardware()))


@router.post("/sandboxes/{id}/connect")
@router.post("/v2/sandboxes/{id}/connect")
@router.post("/sandboxes/{id}/resume", status_code=201)
async def connect(service: TheService, id: SandboxId, body: Connect) -> Json:
    return _with_tokens(await service.sandboxes.resume(id, body.timeout, not body.memory, **body.hardware()))


@router.get("/v2/sandboxes")
async def list_sandboxes(
    service: TheService,
    project: Project,
    paging: Paged,
    metadata: str = "",
    state: Annotated[list[str] | None, Query()] = None,
    template: str | None = None,
    started_after: Annotated[datetime | None, Query(alias="startedAfter")] = None,
) -> Response:
    labels = {(unquote(name), unquote(value)) for name, value in parse_qsl(metadata, keep_blank_values=True)}
    rows = service.sandboxes.of_project(project)
    created = {
        row.id: row.created
        async for row in paced(rows)
        if labels <= row.options.metadata.items()
        and (not state or _state(row) in ",".join(state).split(","))
        and (not template or untagged(template) == row.source)
        # Rounded as `startedAt` is, so that a sandbox is found by its own.
        and (not started_after or datetime.fromtimestamp(row.since, UTC).timestamp() >= started_after.timestamp())
    }
    page = rows.only(paging.page(created, created.__getitem__))
    return await listing(None, (_info(service, row) for row in page), paging.response.headers)


@router.get("/sandboxes/{id}")
async def get_info(service: TheService, id: SandboxId) -> Json:
    row = service.sandboxes.get(id)
    return _with_tokens(row) | _info(service, row)


@router.delete("/sandboxes/{id}", status_code=204)
async def kill(service: TheService, id: SandboxId) -> None:
    await service.sandboxes.delete(id)


@router.post("/sandboxes/{id}/timeout", status_code=204)
async def set_timeout(service: TheService, id: SandboxId, body: Timeout) -> None:
    await service.sandboxes.expire_in(id, body.timeout)


@router.put("/sandboxes/{id}/paused-retention", status_code=204)
async def set_retention(service: TheService, id: SandboxId, body: Retention) -> None:
    await service.sandboxes.update(id, retention=body.paused_retention_seconds)


@router.put("/sandboxes/{id}/network", status_code=204)
async def update_network(service: TheService, id: SandboxId, body: Egress) -> None:
    await service.sandboxes.set_network(id, body.network(service.settings.network), body.e2b_fields())


@router.post("/sandboxes/{id}/pause", status_code=204)
async def pause(service: TheService, id: SandboxId, body: CreateSnapshot) -> None:
    try:
        await service.sandboxes.pause(id, reboot=not body.memory, strict=True)
    except Incompatible as error:  # The SDKs take any 409 to mean "paused already", and raise nothing.
        raise InvalidRequest(error.message) from error


@router.post("/sandboxes/{id}/fork", status_code=201)
async def fork(
    service: TheService, id: SandboxId, body: Fork, idempotency_key: Annotated[str | None, Header()] = None
) -> list[Json]:
    results = await service.sandboxes.fork_each(id, body.count, body.timeout, idempotency_key)
    return [
        {"sandbox": _with_tokens(each)} if isinstance(each, SandboxRow) else {"error": each.to_json()}
        for each in results
    ]


@router.get("/sandboxes/{id}/metrics")
async def metrics(service: TheService, id: SandboxId, start: int = 0, end: int = _NEVER) -> list[Json]:
    samples = await service.sandboxes.samples(id)
    vcpus = service.sandboxes.machine_config(service.sandboxes.get(id)).vcpus
    points, busy, uptime = [], 0.0, 0.0
    for taken, sample in samples:
        share = (sample.cpu_seconds - busy) / max(sample.uptime - uptime, 0.01) / vcpus
        busy, uptime = sample.cpu_seconds, sample.uptime
        point = {
            "timestamp": iso_time(taken),
            "timestampUnix": int(taken),
            "cpuCount": vcpus,
            "cpuUsedPct": round(100 * min(max(share, 0), 1), 2),
            "memUsed": sample.memory_used,
            "memTotal": sample.memory_total,
            "memCache": sample.memory_cached,
            "diskUsed": sample.disk_used,
            "diskTotal": sample.disk_total,
        }
        if start <= int(taken) <= end:
            points.append(point)
    return points


@router.post("/sandboxes/{id}/snapshots", status_code=201)
async def create_snapshot(service: TheService, id: SandboxId, body: CreateSnapshot) -> Json:
    return _snapshot(await service.sandboxes.snapshots.take(id, body.name and untagged(body.name), not body.memory))


@router.get("/snapshots")
async def list_snapshots(
    service: TheService,
    project: Project,
    paging: Paged,
    sandbox: Annotated[str, Query(alias="sandboxID")] = "",
    name: str = "",
) -> list[Json]:
    found = [
        each
        for each in service.sandboxes.snapshots.all(project)
        if sandbox in ("", each.sandbox) and untagged(name) in ("", each.name, each.name.partition(":")[0])
    ]
    return [*map(_snapshot, paging.page(found, lambda each: each.created))]


@router.api_route("/volumes{_:path}", methods=["GET", "POST", "PUT", "DELETE"])
async def volumes() -> None:
    raise unsupported("volumes; start sandboxes from a snapshot that holds the files")


@router.api_route("/secrets{_:path}", methods=["GET", "POST", "PUT", "DELETE"])
async def secrets() -> None:
    raise unsupported("secrets; pass them in `envs`")


def _exists(service: Service, project: str, name: str) -> bool:
    templates, snapshots = service.templates[project], service.sandboxes.snapshots
    return bool(template_names.tagged(templates, name) or snapshots.find(project, name))


def _with_tokens(row: SandboxRow) -> Json:
    return _identity(row) | {"envdAccessToken": row.token, "trafficAccessToken": row.issued_traffic_token}


def _identity(row: SandboxRow) -> Json:
    known = {"sandboxID": row.id, "templateID": row.source, "alias": row.source}
    return known | {"clientID": "treesearch", "envdVersion": ENVD_VERSION}


def _state(row: SandboxRow) -> str:
    return "paused" if row.paused_by_user else "running"


def _info(service: Service, row: SandboxRow) -> Json:
    options, machine_config = row.options, service.sandboxes.machine_config(row)
    on_timeout = "pause" if options.on_timeout == "pause" else "kill"
    info = _identity(row) | row.e2b_fields
    info["network"] = info.get("network", {}) | {"allowPublicTraffic": not row.private}
    if row.paused_by_user:
        info["pauseMode"] = "filesystem" if row.reboot else "full"
    return info | {
        "state": _state(row),
        "startedAt": iso_time(row.since),
        "endAt": iso_time(service.nodes.get(row.node).created if row.paused_by_user else row.expires or _NEVER),
        "expiresAt": iso_time(row.expires) if row.paused_by_user and row.expires else None,
        "pausedRetentionSeconds": options.retention and int(options.retention),
        "cpuCount": machine_config.vcpus,
        "memoryMB": machine_config.memory_mib,
        "diskSizeMB": machine_config.disk_mib,
        "metadata": options.metadata,
        "lifecycle": {"onTimeout": on_timeout, "autoResume": options.auto_resume},
    }


def _snapshot(snapshot: Snapshot) -> Json:
    tagged = snapshot.name if ":" in snapshot.name else f"{snapshot.name}:default"
    return {"snapshotID": tagged, "names": [] if snapshot.name == snapshot.node else [tagged]}
