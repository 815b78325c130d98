"""Templates that stand in for images, so that a server with no registry can build what names them."""

from contextlib import suppress

from storage.oci.errors import ImageError
from storage.oci.references import Reference
from treesearch.builds.plan import BaseImage
from treesearch.lineage.templates import HIDDEN, TemplateRow, TemplateTable
from treesearch.models.templates import Options


def find(templates: TemplateTable, base: str | BaseImage, options: Options) -> TemplateRow | None:
    """The template that `base` means. A pull takes one only if it is `cached`, and never the one that it is making."""
    if isinstance(base, BaseImage) and (base.archive or not options.cached):
        return None
    name = base if isinstance(base, str) else base.reference or ""
    if name.startswith((HIDDEN, "docker://")):
        return None
    if (isinstance(base, str) or name != options.name) and (template := templates.find(name)):
        return template
    if wanted := _reference(name):
        for other in templates.names():
            if other != options.name and _is_qualified(other) and _reference(other) == wanted:
                return templates.find(other)
    return None


def _is_qualified(name: str) -> bool:
    """Whoever calls a template `python` does not mean it to be `python:latest`."""
    return ":" in name or "/" in name


def _reference(name: str) -> Reference | None:
    with suppress(ImageError):
        return Reference.parse(name)
    return None
