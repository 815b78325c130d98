"""E2B's names, tags and builds, on this server's templates.

The template `app:v1` is E2B's `app` under the tag `v1`, and plain `app` is the tag `default`.
"""

import uuid

from api.e2b.common import untagged
from treesearch.builds.manager import TemplateManager
from treesearch.errors import NotFound
from treesearch.models.templates import TemplateRecord

BUILD_LABEL = "e2b_build"


def split(name: str) -> tuple[str, str]:
    stem, colon, tag = name.rpartition(":")
    return (stem, tag) if colon and "/" not in tag else (name, "default")


def join(stem: str, tag: str) -> str:
    return untagged(f"{stem}:{tag}")


def build_id(template: TemplateRecord) -> str:
    return str(template.metadata.get(BUILD_LABEL) or uuid.UUID(template.id * 2))


def tagged(templates: TemplateManager, stem: str) -> dict[str, TemplateRecord]:
    return {split(each.name)[1]: each for each in templates.all() if split(each.name)[0] == stem}


def family(templates: TemplateManager, stem: str) -> dict[str, TemplateRecord]:
    if found := tagged(templates, stem):
        return found
    raise NotFound(f"there is no template {stem!r}")


def resolve(templates: TemplateManager, name: str) -> str:
    """This server's name for it. A build's id may stand in place of a tag."""
    stem, tag = split(name)
    if tag == "default":
        return stem
    return next((each.name for each in tagged(templates, stem).values() if build_id(each) == tag), name)


def covered(templates: TemplateManager, name: str) -> list[str]:
    """The templates that a name means: the one with its tag or, if it has no tag, all of them."""
    if split(name)[0] == name:
        return [each.name for each in family(templates, name).values()]
    return [resolve(templates, name)]


async def assign(templates: TemplateManager, name: str, tags: list[str]) -> str:
    """Give a template more tags. Returns its build's id."""
    id = build_id(templates.get(name))
    await templates.alias(name, {join(split(name)[0], tag) for tag in tags}, {BUILD_LABEL: id})
    return id
