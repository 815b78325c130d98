"""E2B's names, tags and builds, on this server's templates.

The template `app:v1` is E2B's `app` under the tag `v1`, and plain `app` is the tag `default`.
"""

import uuid

from api.e2b.common import untagged
from treesearch.errors import NotFound
from treesearch.lineage.templates import TemplateRow
from treesearch.service import Service

BUILD_LABEL = "e2b_build"


def split(name: str) -> tuple[str, str]:
    stem, colon, tag = name.rpartition(":")
    return (stem, tag) if colon and "/" not in tag else (name, "default")


def join(stem: str, tag: str) -> str:
    return untagged(f"{stem}:{tag}")


def build_id(template: TemplateRow) -> str:
    return str(template.metadata.get("metadata", {}).get(BUILD_LABEL) or uuid.UUID(template.id * 2))


def tagged(service: Service, stem: str) -> dict[str, TemplateRow]:
    return {split(each.name)[1]: each for each in service.lineage.templates.listed() if split(each.name)[0] == stem}


def family(service: Service, stem: str) -> dict[str, TemplateRow]:
    if found := tagged(service, stem):
        return found
    raise NotFound(f"there is no template {stem!r}")


def resolve(service: Service, name: str) -> str:
    """This server's name for it. A build's id may stand in place of a tag."""
    stem, tag = split(name)
    if tag == "default":
        return stem
    return next((each.name for each in tagged(service, stem).values() if build_id(each) == tag), name)


async def assign(service: Service, name: str, tags: list[str]) -> str:
    """Give a template more tags. Returns its build's id."""
    templates = service.lineage.templates
    async with service.lineage.writing():
        source = templates.get(name)
        labels = source.metadata.get("metadata", {}) | {BUILD_LABEL: build_id(source)}
        for alias in {join(split(name)[0], tag) for tag in tags} - {name}:
            templates.add(alias, source.version, source.manifest, [], metadata=source.metadata | {"metadata": labels})
    return build_id(source)
