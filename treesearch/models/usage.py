"""Where the disk went."""

from typing import Literal

from pydantic import Field

from treesearch.models.fields import Record
from treesearch.models.projects import ProjectRecord


class DiskPart(Record):
    """One kind of thing in a data directory."""

    name: str
    bytes: int
    freed_by: str


class DiskReport(Record):
    """The server's own disk, counted as `du` counts."""

    data_dir: str
    parts: list[DiskPart]
    total_bytes: int
    free_bytes: int
    guest_cache: str = Field(description="Where guests' kernels and base disks are built, apart from `data_dir`.")
    guest_cache_bytes: int


class ProjectUsage(ProjectRecord):
    """A project, with the three parts of its `bytes`."""

    tree_bytes: int
    template_bytes: int
    build_cache_bytes: int


class StoredItem(Record):
    """A tree or a template, with the bytes that its project's quota counts for it."""

    project: str
    kind: Literal["tree", "template"]
    name: str
    bytes: int


class DiskUsage(Record):
    """What a server stores. A project's key sees only that project."""

    projects: list[ProjectUsage]
    largest: list[StoredItem] = Field(description="At most 20, the largest first.")
    disk: DiskReport | None = Field(None, description="Only for the server's own key.")
