"""Templates that stand in for images, so that a server with no registry can build what names them."""

from storage.oci.references import canonical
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
    for other in templates.names():
        qualified = ":" in other or "/" in other  # Whoever calls a template `python` does not mean `python:latest`.
        if qualified and other != options.name and canonical(other) == canonical(name):
            return templates.find(other)
    return None
