"""E2B's routes on templates that exist, and on their tags."""

from dataclasses import asdict

from api.dependencies import TheService, TheTemplates
from api.e2b import template_names
from api.e2b.builds import Tags, TemplateBuild, TheBuilds
from api.e2b.common import Body, Json, Paged, control_router, iso_time, untagged
from api.e2b.sandboxes import ENVD_VERSION
from treesearch.errors import Conflict
from treesearch.models.templates import TemplateName, TemplateRecord
from vmm.machine import MachineConfig

router = control_router()


class AssignTags(Body):
    target: TemplateName
    tags: Tags


class RemoveTags(Body):
    name: TemplateName
    tags: Tags


@router.get("/v2/templates")
async def list_templates(templates: TheTemplates, paging: Paged) -> list[Json]:
    families: dict[str, dict[str, TemplateRecord]] = {}
    for template in templates.all():
        stem, tag = template_names.split(template.name)
        families.setdefault(stem, {})[tag] = template
    return [*map(_described, paging.page(families.values(), lambda family: _main(family).created))]


@router.get("/v2/templates/{name:path}")
async def get_template(templates: TheTemplates, name: str) -> Json:
    family = template_names.family(templates, name)
    return _described(family) | ({"defaultBuild": _build(family["default"])} if "default" in family else {})


@router.get("/templates/aliases/{name:path}")
async def exists(service: TheService, templates: TheTemplates, name: str) -> Json:
    stem, _ = template_names.split(name)
    if not service.sandboxes.snapshots.find(templates.project, untagged(name)):
        for each in template_names.covered(templates, name):
            templates.get(each)
    return {"templateID": stem, "public": False}


@router.get("/templates/{name:path}/tags")
async def get_tags(templates: TheTemplates, name: str) -> list[Json]:
    family = template_names.family(templates, name)
    return [
        {"tag": tag, "buildID": template_names.build_id(it), "createdAt": iso_time(it.created)}
        for tag, it in family.items()
    ]


@router.get("/templates/{name:path}/builds")
async def list_builds(
    templates: TheTemplates, registry: TheBuilds, paging: Paged, name: str, statuses: str = "", tags: str = ""
) -> list[Json]:
    """Those that have a tag, and those of this run of the server that are unfinished or failed."""
    builds = {it.id: _unfinished(it) for it in registry.builds.values() if it.stem == name and it.status != "ready"}
    for tag, template in (template_names.tagged if builds else template_names.family)(templates, name).items():
        builds.setdefault(template_names.build_id(template), _build(template) | {"tags": []})["tags"].append(tag)
    found = [
        build
        for build in builds.values()
        if (not statuses or build["status"] in statuses.split(","))
        and (not tags or set(build["tags"]) & set(tags.split(",")))
    ]
    return paging.page(found, lambda build: build["createdUnix"])


@router.post("/templates/tags", status_code=201)
async def assign_tags(templates: TheTemplates, body: AssignTags) -> Json:
    if "base" in (template_names.join(template_names.split(body.target)[0], tag) for tag in body.tags):
        raise Conflict("`base` is built in, so its default tag cannot move")
    target = template_names.resolve(templates, body.target)
    return {"tags": body.tags, "buildID": await template_names.assign(templates, target, body.tags)}


@router.delete("/templates/tags", status_code=204)
async def remove_tags(templates: TheTemplates, body: RemoveTags) -> None:
    for tag, template in template_names.family(templates, body.name).items():
        if tag in body.tags:
            await templates.delete(template.name)


@router.delete("/templates/{name:path}", status_code=204)
async def delete(service: TheService, templates: TheTemplates, name: str) -> None:
    """A snapshot, one tag of a template, or a template with all its tags."""
    if service.sandboxes.snapshots.find(templates.project, untagged(name)):
        return await service.sandboxes.snapshots.delete(templates.project, untagged(name))
    for each in template_names.covered(templates, name):
        await templates.delete(each)


def _main(family: dict[str, TemplateRecord]) -> TemplateRecord:
    return family.get("default") or max(family.values(), key=lambda template: template.created)


def _described(family: dict[str, TemplateRecord]) -> Json:
    stem, _ = template_names.split(_main(family).name)
    return _build(_main(family)) | {
        "templateID": stem,
        "names": [stem],
        "aliases": [stem],
        "public": False,
        "isDefault": stem == "base",
        "buildStatus": "ready",
        "buildCount": len({*map(template_names.build_id, family.values())}),
        # The SDKs insist on these three, which this server does not keep.
        "createdBy": None,
        "lastSpawnedAt": None,
        "spawnCount": 0,
    }


def _build(template: TemplateRecord) -> Json:
    facts = _facts(template_names.build_id(template), template.created, template.model_dump())
    return facts | {"status": "ready", "finishedAt": iso_time(template.created)}


def _unfinished(build: TemplateBuild) -> Json:
    facts = _facts(build.id, build.created, asdict(MachineConfig()) | build.hardware)
    return facts | {"status": build.status, "tags": []}


def _facts(id: str, created: float, machine: Json) -> Json:
    sizes = {"cpuCount": machine["vcpus"], "memoryMB": machine["memory_mib"], "diskSizeMB": machine["disk_mib"]}
    times = {"createdAt": iso_time(created), "updatedAt": iso_time(created), "createdUnix": created}
    return sizes | times | {"buildID": id, "envdVersion": ENVD_VERSION}
