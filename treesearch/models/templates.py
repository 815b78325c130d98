"""Templates as the API has them: the record, and the requests that make one."""

from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from treesearch.models.actions import Environment, GuestPath
from treesearch.models.fields import Finite, Record, Request
from treesearch.models.network import Network

MAX_DOCKERFILE = 4 << 20
TEMPLATE_NAME = r"^[A-Za-z0-9_][A-Za-z0-9_.:@/+-]{0,199}$"

TemplateName = Annotated[str, Field(pattern=TEMPLATE_NAME)]
Line = Annotated[str, Field(min_length=1, max_length=100_000)]
Programs = Annotated[list[Line] | None, Field(max_length=1000, description="The only ones that actions may name.")]


class ImageSettings(Record):
    """What an image says about the programs that run in it."""

    env: dict[str, str] = Field(default_factory=dict)
    workdir: str | None = None
    user: str | None = None
    entrypoint: list[str] = Field(default_factory=list)
    cmd: list[str] = Field(default_factory=list)


class TemplateRecord(ImageSettings):
    """A template, with the settings of its image and of its build."""

    id: str = Field(description="Of this version.")
    name: str
    source: str = Field(description="The image, template or node that it was made from.")
    vcpus: int
    memory_mib: int
    disk_mib: int
    start: str | None = None
    ready: str | None = None
    programs: list[str] | None = None
    cached: bool = False
    created: float
    metadata: dict[str, Any] = Field(default_factory=dict)


class Login(Request):
    username: str = Field(max_length=1000)
    password: str = Field(max_length=100_000, repr=False)
    registry: str | None = Field(None, description="The only one to get it; else that of the last image to start from.")


class Options(Request):
    """A size that is left out is the base template's or, for an image, that of `base`."""

    name: TemplateName
    vcpus: int | None = Field(None, ge=1, le=32)
    memory_mib: int | None = Field(None, ge=128, le=1 << 20)
    disk_mib: int | None = Field(None, ge=16, le=1 << 20)
    env: Environment = Field(default_factory=dict, description="Added to the image's variables, after the last step.")
    workdir: GuestPath | None = Field(None, description="In place of the image's. It is made if it is missing.")
    user: Line | None = Field(None, description="For actions, in place of the image's, who still runs what is started.")
    folders: list[GuestPath] = Field(default_factory=list, max_length=100, description="Made for any user to write in.")
    command: Annotated[list[str], Field(min_length=1, max_length=1000)] | None = Field(
        None, description="The image's ENTRYPOINT, if it has one, is started with this in place of CMD."
    )
    start: Line | None = Field(None, description="A shell line that is left running in the template.")
    ready: Line | None = Field(None, description="A shell line, tried until it succeeds. Alone, it has CMD started.")
    ready_timeout: Finite = Field(300, gt=0, le=86400)
    timeout: Finite = Field(3600, gt=0, le=86400, description="Seconds for each RUN.")
    network: Network | bool | None = Field(None, description="For RUN and `start`. On if the server's is.")
    programs: Programs = None
    no_cache: bool = False
    pull: bool = Field(
        False, description="Ask registries whether tags have moved, as a pull that is not `cached` does."
    )
    cached: bool = Field(False, description="It can be made again, so the server may drop it when it has too many.")
    login: Login | None = None
    saved_logins: list[Login] = Field(
        default_factory=list, max_length=100, description="Each for the registry that it names, and dropped if refused."
    )

    @model_validator(mode="after")
    def _starts_one(self) -> Self:
        if self.command and self.start:
            raise ValueError("give command or start, not both")
        return self


class Pull(Options):
    image: str | None = Field(None, max_length=1000, description="A reference or, with `upload`, a tag in the archive.")
    upload: str | None = Field(None, description="An OCI layout as a tar, or what `docker save` writes.")

    @model_validator(mode="after")
    def _has_source(self) -> Self:
        if not (self.image or self.upload):
            raise ValueError("give image or upload")
        return self


class Build(Options):
    dockerfile: str = Field(max_length=MAX_DOCKERFILE, description="Its text.")
    context: str | None = Field(None, description="An upload: a tar of the files that COPY and ADD may name.")
    build_args: dict[str, str] = Field(default_factory=dict)
    target: str | None = Field(None, description="The stage to build; the last unless given.")


class FromNode(Request):
    name: TemplateName
    node: str
    programs: Programs = None
