"""What a task may say about its sandbox."""

import json
import os
from typing import Literal, Self

from pydantic import BaseModel, field_validator, model_validator

_SOURCES = "template", "image", "dockerfile", "node"
_SIZES = "vcpus", "memory_mib", "disk_mib"


class TreesearchConfig(BaseModel, frozen=True, extra="forbid"):
    """It names at most one of a template, an image, a Dockerfile and a node. With none, samples start from `base`."""

    template: str | None = None
    image: str | None = None
    dockerfile: str | None = None
    node: str | None = None
    runtime: Literal["vm", "gvisor"] | None = None
    network: bool | dict[str, list[str]] = False
    vcpus: int | None = None
    memory_mib: int | None = None
    disk_mib: int | None = None

    @field_validator("dockerfile")
    @classmethod
    def _absolute(cls, path: str | None) -> str | None:
        """At once, since Inspect is in the task's folder only while it loads the task."""
        return path and os.path.abspath(path)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if len(named := [name for name in _SOURCES if getattr(self, name)]) > 1:
            raise ValueError(f"a sandbox starts from one thing, so give only one of {' and '.join(named)}")
        if any(getattr(self, name) for name in _SIZES) and not (self.image or self.dockerfile):
            raise ValueError("sizes are for an image or a Dockerfile; a template or a node keeps those that it has")
        return self

    def __hash__(self) -> int:
        """Inspect keeps configs in sets, and `network` may be a dict."""
        return hash(json.dumps(self.model_dump(), sort_keys=True))
