"""What a sandbox starts with, and how long it lives."""

from typing import Annotated, Literal

from pydantic import Field

from treesearch.fields import Finite, Request

Seconds = Annotated[Finite, Field(ge=0, le=100 * 366 * 86400)]
_Text = Annotated[str, Field(max_length=100_000)]
Labels = Annotated[dict[_Text, _Text], Field(max_length=1000)]
Variables = Annotated[dict[Annotated[_Text, Field(pattern=r"^[^=]+$")], _Text], Field(max_length=1000)]


class Lifetime(Request):
    timeout: Seconds | None = Field(None, description="Its time to live, counted anew at each resume. None: no end.")
    on_timeout: Literal["pause", "delete"] = "pause"
    auto_resume: bool = Field(True, description="Whether traffic to its ports resumes it from a pause.")
    idle_after: Seconds | None = Field(
        None, description="Seconds without a request after which it may be frozen until the next. None: never."
    )
    retention: Seconds | None = Field(None, description="Seconds that it may stay paused before it is deleted.")


class SandboxOptions(Lifetime):
    metadata: Labels = Field(default_factory=dict)
    env: Variables = Field(default_factory=dict, description="Set for every command.")
