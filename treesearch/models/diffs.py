"""How two nodes' files differ."""

from typing import Literal

from pydantic import Field

from treesearch.models.fields import Record


class ChangedFile(Record):
    """A file of a diff, as it is in the node or, if it was removed, as it was."""

    path: str
    status: Literal["added", "changed", "removed"]
    type: Literal["file", "symlink", "other"]
    size: int
    mode: int
    target: str | None = None
    binary: bool | None = Field(None, description="Null if the diff was truncated before it read this file.")


class Diff(Record):
    """How two nodes' files differ."""

    files: list[ChangedFile]
    patch: str = Field(description="The text files' changes, in git's format, with paths from /.")
    truncated: bool = Field(description="A limit kept something out of `files` or `patch`.")
