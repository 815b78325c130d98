"""Templates that stand in for images, so that a server with no registry can build what names them."""

from contextlib import suppress

from storage.oci.errors import ImageError
from storage.oci.references import Reference
from treesearch.lineage.templates import HIDDEN, Template, Templates
from treesearch.service.building.plan import Image


def find(templates: Templates, base: str | Image, making: str) -> Template | None:
    """The template that `base` means. An image is never stood in for by the template that is being made of it."""
    if isinstance(base, Image) and base.archive:
        return None
    name = base if isinstance(base, str) else base.reference or ""
    if name.startswith((HIDDEN, "docker://")):
        return None
    if (isinstance(base, str) or name != making) and (template := templates.find(name)):
        return template
    if wanted := _reference(name):
        # A bare name such as `python` was not chosen to mean `python:latest`.
        for other in templates.names():
            if other != making and set(other) & set(":/") and _reference(other) == wanted:
                return templates.find(other)
    return None


def _reference(name: str) -> Reference | None:
    with suppress(ImageError):
        return Reference.parse(name)
    return None
