"""What a sandbox starts with, how long it lives, and what it can leave behind."""

from typing import Annotated, Literal

from pydantic import Field

from treesearch.models.fields import Finite, Record, Request

Seconds = Annotated[Finite, Field(ge=0, le=100 * 366 * 86400)]
_Text = Annotated[str, Field(max_length=100_000)]
Labels = Annotated[dict[_Text, _Text], Field(max_length=1000)]
Variables = Annotated[dict[Annotated[_Text, Field(pattern=r"^[^=]+$")], _Text], Field(max_length=1000)]


class Lifetime(Request):
    timeout: Seconds | None = Field(None, description="Its time to live, counted anew at each resume. None: no end.")
    on_timeout: Literal["pause", "delete"] = "pause"
    keep_memory: bool = Field(True, description="False makes the resume after a timeout a reboot.")
    auto_resume: bool = Field(True, description="Whether traffic to its ports resumes it from a pause.")
    idle_after: Seconds | None = Field(
        None, description="Seconds without a request after which it may be frozen until the next. None: never."
    )
    retention: Seconds | None = Field(None, description="Seconds that it may stay paused before it is deleted.")


class SandboxOptions(Lifetime):
    metadata: Labels = Field(default_factory=dict)
    env: Variables = Field(default_factory=dict, description="Set for every command.")


class Snapshot(Record):
    """A name for a node, which keeps it from every prune."""

    name: str
    tree: str
    node: str
    sandbox: str = Field(description="The one that it was taken of.")
    reboot: bool = Field(description="Whether sandboxes made from it keep only its disk.")
    created: float
