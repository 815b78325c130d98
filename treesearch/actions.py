"""What can be done in a guest, and what is seen in return."""

import base64
from typing import Annotated, Any

from pydantic import Field

from treesearch.fields import Finite, Key, Metadata, Record, Request

MAX_OUTPUT = 1 << 20
"""Bytes kept of each stream: its head and its tail."""

Environment = dict[Annotated[str, Field(pattern=r"^[^=]+$")], str]


class Edge(Request):
    """What any action may say about the node that it makes."""

    key: Key | None = Field(None, description="Per tree. A retry under the same key returns the same node.")
    prior: Finite | None = None
    cost: Finite | None = Field(None, ge=0, description="Counts against the tree's cost budget.")
    metadata: Metadata | None = None

    def essence(self) -> dict[str, Any]:
        """What it does in the guest: all that a retry must repeat, and all that the node records as its action."""
        return self.model_dump(exclude=set(Edge.model_fields), exclude_defaults=True)


class Run(Edge):
    """A shell line, run by `/bin/sh -c`, or a program and its arguments."""

    run: Annotated[str, Field(min_length=1)] | Annotated[list[str], Field(min_length=1)]
    cwd: str | None = None
    env: Environment | None = None
    user: str | None = None
    stdin: str | None = None
    timeout: Finite = Field(60, gt=0, le=86400, description="Seconds, after which its process group is killed.")


Action = Run


class Observation(Record):
    stdout: str = ""
    stderr: str = ""
    exit_code: int = 0
    timed_out: bool = False
    truncated: bool = False
    duration_ms: Finite = 0
    stdout_base64: str | None = Field(None, description="The exact bytes, where they are not UTF-8.")
    stderr_base64: str | None = Field(None, description="The exact bytes, where they are not UTF-8.")

    @classmethod
    def of(cls, stdout: bytes = b"", stderr: bytes = b"", **fields: Any) -> "Observation":
        for name, data in (("stdout", stdout), ("stderr", stderr)):
            fields[name] = data.decode(errors="replace")
            fields[f"{name}_base64"] = None if fields[name].encode() == data else base64.b64encode(data).decode()
        return cls(**fields)

    @property
    def stdout_bytes(self) -> bytes:
        return base64.b64decode(self.stdout_base64) if self.stdout_base64 else self.stdout.encode()

    @property
    def stderr_bytes(self) -> bytes:
        return base64.b64decode(self.stderr_base64) if self.stderr_base64 else self.stderr.encode()
