"""A build as plain data, whether it came from a Dockerfile or not."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

Log = Callable[[str], None]
"""Gets a line at a time, without its newline, on the event loop."""


@dataclass(frozen=True)
class RunStep:
    command: str | list[str]
    """A line for `/bin/sh -c`, or a program and its arguments."""
    user: str | None = None
    folders: list[str] = field(default_factory=list)
    """Made first, in place of cache mounts."""
    offline: bool = False


@dataclass(frozen=True)
class CopyStep:
    """Docker's rules: sources may hold wildcards, and a folder stands for what is in it."""

    sources: list[str]
    destination: str
    origin: Path | str | dict[str, str] | None = None
    """A folder or a tar (compressed or not) on the server; a stage, template or image; or texts by file name.

    None is the build's context.
    """
    owner: str | None = None
    mode: int | None = None
    extract: bool = False
    """Unpack sources that are tar archives, as ADD does."""


@dataclass(frozen=True)
class Env:
    values: dict[str, str]


@dataclass(frozen=True)
class Arg:
    """Variables for the rest of the stage that do not stay in the template."""

    values: dict[str, str]


@dataclass(frozen=True)
class User:
    user: str


@dataclass(frozen=True)
class Workdir:
    path: str


@dataclass(frozen=True)
class Cmd:
    argv: list[str]


@dataclass(frozen=True)
class Entrypoint:
    argv: list[str]


@dataclass(frozen=True)
class MountPoints:
    """The whole disk forks with a node, so these are only made, as folders."""

    paths: list[str]


@dataclass(frozen=True)
class Note:
    """A line for the log, about an instruction that needs no work."""

    text: str


Step = RunStep | CopyStep | Env | Arg | User | Workdir | Cmd | Entrypoint | MountPoints | Note


@dataclass(frozen=True)
class DeferredStep:
    """A step that depends on the ENV and ARG values in force when it is reached. `dockerfile_syntax` fills them in."""

    title: str
    step: Callable[[Mapping[str, str]], Step]


@dataclass(frozen=True)
class BaseImage:
    """Never a stage. With an `archive`, the reference chooses among the images in it."""

    reference: str | None
    archive: Path | None = None

    def __str__(self) -> str:
        return self.reference or "archive"


@dataclass(frozen=True)
class Stage:
    base: str | BaseImage
    """A text is the first of these that it names: an earlier stage, `scratch`, a template, an image."""
    steps: Sequence[Step | DeferredStep] = field(default_factory=list)
    name: str | None = None
    """In lower case."""
