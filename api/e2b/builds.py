"""E2B's routes that build a template: ask, upload the files, start, and poll."""

import asyncio
import secrets
import time
import uuid
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal, TypeVar

from fastapi import APIRouter, Depends, Query, Request
from pydantic import Field

from api.dependencies import Project, TheService, TheTemplates
from api.e2b import template_names
from api.e2b.build_steps import TemplateDefinition
from api.e2b.common import Json, control_router, iso_time, parse
from api.e2b.requests import Hardware
from treesearch.builds.plan import BaseImage, Stage
from treesearch.errors import InvalidRequest, NotFound, TreesearchError, Unauthorized
from treesearch.models.templates import ImageSettings, Options, TemplateName, TemplateRecord

T = TypeVar("T")

_REMEMBERED = 10_000
_LOG_LINES = 20_000
_KEPT_LOGS = 50

router = control_router()
keyless = APIRouter(include_in_schema=False)

Tags = Annotated[list[Annotated[str, Field(pattern=r"^[\w.-]{1,64}$")]], Field(max_length=100)]


@dataclass
class TemplateBuild:
    stem: str
    tags: list[str]
    hardware: dict[str, int]
    id: str = field(default_factory=lambda: str(uuid.uuid4()))
    status: Literal["waiting", "building", "ready", "error"] = "waiting"
    failure: str | None = None
    created: float = field(default_factory=time.time)
    lines: list[tuple[float, str]] = field(default_factory=list)

    def end(self, task: asyncio.Task[TemplateRecord | TreesearchError]) -> None:
        """Of an error only the message is kept, since its traceback holds all that the build held."""
        if not task.cancelled():
            failed = isinstance(outcome := task.result(), TreesearchError)
            self.status, self.failure = ("error", str(outcome)) if failed else ("ready", None)

    def log(self, line: str) -> None:
        if len(self.lines) <= _LOG_LINES:
            self.lines.append((time.time(), line if len(self.lines) < _LOG_LINES else "The rest is left out."))


@dataclass
class BuildRegistry:
    """One project's builds and their files, until the server stops. The templates that they make are stored."""

    builds: dict[str, TemplateBuild] = field(default_factory=dict)
    tickets: dict[str, str] = field(default_factory=dict)
    """The hash of the files that each upload address is for."""
    uploads: dict[str, list[str]] = field(default_factory=dict)

    def build(self, id: str) -> TemplateBuild:
        if id not in self.builds:
            raise NotFound(f"there is no build {id!r}; the server forgets builds when it stops")
        return self.builds[id]


async def _registry(request: Request, project: Project) -> BuildRegistry:
    registry: BuildRegistry = request.app.state.e2b_builds[project]
    return registry


TheBuilds = Annotated[BuildRegistry, Depends(_registry)]


class CreateTemplate(Hardware):
    name: TemplateName
    tags: Tags | None = None


@router.post("/v3/templates", status_code=202)
async def create(templates: TheTemplates, registry: TheBuilds, body: CreateTemplate) -> Json:
    stem, tag = template_names.split(body.name)
    tags = list(dict.fromkeys([tag, *(body.tags or [])] if body.name != stem else body.tags or [tag]))
    for tag in tags:
        templates.require_free(template_names.join(stem, tag))
    build = TemplateBuild(stem, tags, body.hardware())
    _remember(registry.builds, build.id, build)
    for old in [each for each in registry.builds.values() if each.status in ("ready", "error")][:-_KEPT_LOGS]:
        old.lines.clear()
    return {"templateID": stem, "buildID": build.id, "public": False, "names": [stem], "aliases": [stem], "tags": tags}


@router.get("/templates/{_:path}/files/{digest}", status_code=201)
async def upload_address(request: Request, registry: TheBuilds, digest: str) -> Json:
    _remember(registry.tickets, ticket := secrets.token_hex(32), digest)
    return {"present": False, "url": str(request.url_for("receive_files", ticket=ticket))}


@keyless.put("/template-files/{ticket}")
async def receive_files(request: Request, service: TheService, ticket: str) -> None:
    """The SDKs send no key here, so the address is the secret. It serves once."""
    for project, registry in request.app.state.e2b_builds.items():
        if (digest := registry.tickets.pop(ticket, None)) is not None:
            upload = await service.uploads.receive(project, request.stream())
            return _remember(registry.uploads, digest, [*registry.uploads.get(digest, []), upload])
    raise Unauthorized("this upload address is unknown or has been used; ask for another")


@router.post("/v2/templates/{_:path}/builds/{id}", status_code=202)
async def start(
    service: TheService, templates: TheTemplates, registry: TheBuilds, id: str, body: TemplateDefinition
) -> None:
    if (build := registry.build(id)).status != "waiting":
        return

    def files(digest: str) -> Path:
        if not registry.uploads.get(digest):
            raise InvalidRequest("the files of a COPY step were not uploaded")
        return resources.enter_context(service.uploads.take(templates.project, registry.uploads[digest].pop()))

    with ExitStack() as resources:
        if body.from_image:
            stage = body.stage(BaseImage(body.from_image), ImageSettings(), files)
        else:
            template = templates.get(template_names.resolve(templates, body.from_template or "base"))
            stage = body.stage(template.name, template, files)
        name = template_names.join(build.stem, build.tags[0])
        options = parse(Options, {"name": name} | build.hardware | body.options())
        build.status = "building"
        task = templates.in_background(_run(templates, build, stage, options, resources.pop_all()))
        task.add_done_callback(build.end)


@router.get("/templates/{_:path}/builds/{id}/status")
async def status(registry: TheBuilds, id: str, offset: Annotated[int, Query(alias="logsOffset", ge=0)] = 0) -> Json:
    build = registry.build(id)
    lines = build.lines[offset : offset + 1000]
    return {
        "templateID": build.stem,
        "buildID": id,
        "status": build.status,
        "logs": [line for _, line in lines],
        "logEntries": [{"timestamp": iso_time(at), "level": "info", "message": line} for at, line in lines],
    } | ({"reason": {"message": build.failure}} if build.failure else {})


async def _run(
    templates: TheTemplates, build: TemplateBuild, stage: Stage, options: Options, resources: ExitStack
) -> TemplateRecord:
    with resources:
        metadata = {template_names.BUILD_LABEL: build.id}
        made = await templates.build([stage], options, build.log, metadata=metadata)
    await template_names.assign(templates, options.name, build.tags)
    return made


def _remember(table: dict[str, T], key: str, value: T) -> None:
    table[key] = value
    if len(table) > _REMEMBERED:
        del table[next(iter(table))]
