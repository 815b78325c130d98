"""Projects, which keep the people who share a server apart, and their keys."""

from typing import Annotated

from pydantic import Field

from treesearch.models.fields import Count, Name, Record, Request

DEFAULT_PROJECT = "default"
"""That of the server's own key. Every server has it."""

ProjectName = Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9_-]{0,62}$")]
"""It names a folder in a repository, whose file system may not tell capitals from small letters."""


class Quotas(Request):
    max_vms: Count | None = Field(None, ge=1, description="The most guests at once. Null: only the server's limit.")
    max_bytes: Count | None = Field(None, description="The most that its trees and templates store. Null: no limit.")


class NewProject(Quotas):
    name: ProjectName


class NewKey(Request):
    read_only: bool = False
    label: Name | None = Field(None, description="Whose it is, or what it is for.")


class ProjectRecord(Record):
    """A project, with its quotas."""

    name: str
    max_vms: int | None = None
    max_bytes: int | None = None
    bytes: int = Field(0, description="What its trees, templates and cached builds store.")
    created: float


class KeyRecord(Record):
    """One of a project's keys."""

    id: str = Field(description="What it is revoked by. It is no secret.")
    project: str
    read_only: bool
    label: str
    created: float
    key: str | None = Field(None, description="Given once, when it is made. The server keeps only a hash.")
