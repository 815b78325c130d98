"""Routes on templates."""

from collections.abc import Sequence
from pathlib import Path

from fastapi import APIRouter, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel

from api.dependencies import Caller, TheService, TheTemplates
from api.listing import listing
from api.middleware.body import JsonRoute
from api.rest.common import LogLine, Resources, lines_of, logging_reply
from api.rest.server import Collected
from storage.concurrency import in_thread
from treesearch.builds import dockerfile
from treesearch.builds.plan import BaseImage, Stage
from treesearch.models.templates import Build, FromNode, Options, Pull, TemplateRecord
from vmm.x86 import DEBIAN_ARCHITECTURE

router = APIRouter(route_class=JsonRoute, prefix="/templates", tags=["templates"])


class Templates(BaseModel):
    templates: list[TemplateRecord]


class BuildLine(LogLine):
    """The last has `template` or `error`. One with nothing keeps a proxy from giving up on a quiet step."""

    template: TemplateRecord | None = None


@router.get("", response_model=Templates)
async def list_templates(templates: TheTemplates) -> Response:
    """By name."""
    return await listing("templates", templates.all())


@router.post("")
async def template_from_node(
    service: TheService, caller: Caller, templates: TheTemplates, body: FromNode
) -> TemplateRecord:
    """The node as it is, running processes included."""
    service.projects.require_node(caller.scope, body.node)
    return await templates.from_node(body)


@router.post("/pull", responses=lines_of(BuildLine))
async def pull(service: TheService, templates: TheTemplates, resources: Resources, body: Pull) -> StreamingResponse:
    """JSON Lines of `{log}`, then one `{template}` or `{error}`. Hanging up cancels the pull."""
    archive = resources.enter_context(service.uploads.take(templates.project, body.upload)) if body.upload else None
    options = body.model_copy(update={"pull": body.pull or not body.cached})
    return _building(templates, resources, [Stage(BaseImage(body.image, archive))], options, None)


@router.post("/build", responses=lines_of(BuildLine))
async def build(service: TheService, templates: TheTemplates, resources: Resources, body: Build) -> StreamingResponse:
    """JSON Lines of `{log}`, then one `{template}` or `{error}`. Hanging up cancels the build."""
    context = resources.enter_context(service.uploads.take(templates.project, body.context)) if body.context else None
    stages = await in_thread(dockerfile.parse, body.dockerfile, body.build_args, DEBIAN_ARCHITECTURE, body.target)
    return _building(templates, resources, stages, body, context)


@router.post("/prune")
async def prune_build_cache(templates: TheTemplates) -> Collected:
    """Forget cached steps and layers, and forms for other runtimes that no tree uses. Every template stays."""
    return Collected(bytes_freed=await templates.prune())


@router.delete("/{name:path}", status_code=204)
async def delete_template(templates: TheTemplates, name: str) -> None:
    """Trees that began with it go on."""
    await templates.delete(name)


def _building(
    templates: TheTemplates, resources: Resources, stages: Sequence[Stage], options: Options, context: Path | None
) -> StreamingResponse:
    return logging_reply(
        resources,
        lambda log: templates.in_background(templates.build(stages, options, log, context)),
        lambda template: BuildLine(template=template),
    )
