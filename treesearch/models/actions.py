"""What can be done in a guest, and what is seen in return."""

import base64
from collections.abc import Mapping, Sized
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Discriminator, Field, Tag, field_validator, model_validator

from treesearch.models.fields import Finite, Key, Metadata, Name, Record, Request, Score
from treesearch.models.sizes import MAX_ACTIONS, has_too_many_actions, json_size

MAX_OUTPUT = 1 << 20
"""Bytes kept of each stream: its head and its tail."""
MAX_FILES = 10_000
MAX_ARGUMENTS = 1 << 18
MAX_INPUT = 2 << 20
MAX_PATCH = 16 << 20
MAX_MODEL_BODY = 16 << 20
"""Bytes of an agent's call to its model, and of the reply."""
NOT_STARTED = "the command could not start: "
_NO_SPACES = {code: None for code in range(0x3001) if chr(code).isspace()}
KINDS = "run", "write", "patch", "session", "sequence", "noop", "agent", "reply"


def _few_arguments(given: Sized) -> Sized:
    """No program can start with more, and a guest could run out of memory in finding that out."""
    if len(given) > MAX_ARGUMENTS:
        raise ValueError(f"a command is limited to {MAX_ARGUMENTS:,} arguments or variables; put the data in a file")
    return given


Environment = Annotated[dict[Annotated[str, Field(pattern=r"^[^=]+$")], str], AfterValidator(_few_arguments)]
Command = (
    Annotated[str, Field(min_length=1)] | Annotated[list[str], Field(min_length=1), AfterValidator(_few_arguments)]
)
GuestPath = Annotated[str, Field(min_length=1, max_length=4096)]
Timeout = Annotated[Finite, Field(gt=0, le=86400)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
ModelPath = Literal["/chat/completions", "/responses", "/messages"]


def _octal(mode: Any) -> Any:
    return int(mode, 8) if isinstance(mode, str) else mode


def _as_step(step: Any) -> Any:
    return {"run": step} if isinstance(step, str | list) else step


def few_actions(items: Any) -> Any:
    """Counted before they are validated, since a step of four bytes makes a model of six hundred."""
    if has_too_many_actions(items):
        raise ValueError(f"a request is limited to {MAX_ACTIONS:,} actions, steps and binary files; split it")
    return items


def _few_files(files: Any) -> Any:
    """pydantic would count them only after making a model of each."""
    if isinstance(files, dict) and len(files) > MAX_FILES:
        raise ValueError(f"at most {MAX_FILES:,} files can be written at once; send the rest in another action")
    return files


class ActionOptions(Request):
    """What any action may say about the node that it makes."""

    key: Key | None = Field(None, description="Per tree. A retry under the same key returns the same node.")
    prior: Score | None = None
    cost: Score | None = Field(None, ge=0, description="Counts against the tree's cost budget.")
    metadata: Metadata | None = None
    wait_for_upload: bool = Field(True, description="In a cluster, reply only once the repository has the node.")

    def payload(self) -> dict[str, Any]:
        """What it does in the guest: all that a retry must repeat, and all that the node records as its action."""
        return self.model_dump(exclude=set(ActionOptions.model_fields), exclude_defaults=True)


class Run(ActionOptions):
    """A shell line, run by `/bin/sh -c`, or a program and its arguments."""

    run: Command
    cwd: str | None = None
    env: Environment | None = None
    user: str | None = None
    stdin: str | None = None
    timeout: Timeout = Field(60, description="Seconds, after which its process group is killed.")
    seed: Seed | None = Field(None, description="Sets TREESEARCH_SEED and PYTHONHASHSEED.")
    bashrc: bool = Field(False, description="Run it under a bash that has read ~/.bashrc, or `sh` if there is no bash.")
    merge_stderr: bool = Field(False, description="Put stderr into stdout, in the order written.")


class Content(Request):
    """A file that is not text, or that needs a mode."""

    text: str | None = None
    base64: str | None = None
    mode: Annotated[int, Field(ge=0, le=0o7777), BeforeValidator(_octal)] | None = Field(
        None, description='A number, or octal digits such as "755".'
    )

    @model_validator(mode="after")
    def _readable(self) -> Self:
        if (self.text is None) == (self.base64 is None):
            raise ValueError("give exactly one of text, base64")
        try:
            self.data()
        except ValueError as error:
            raise ValueError(f"base64 is malformed: {error}") from None
        return self

    def data(self) -> bytes:
        if self.text is not None:
            return self.text.encode()
        return base64.b64decode((self.base64 or "").translate(_NO_SPACES), validate=True)


_File = Annotated[
    Annotated[str, Tag("<text>")] | Annotated[Content, Tag("<content>")],
    Discriminator(lambda file: "<text>" if isinstance(file, str) else "<content>"),
]
Files = Annotated[dict[GuestPath, _File], BeforeValidator(_few_files)]


def as_files(files: Mapping[str, Any]) -> dict[str, Any]:
    """With bytes in the form that JSON can carry."""
    return {
        path: {"base64": base64.b64encode(file).decode()} if isinstance(file, bytes) else file
        for path, file in files.items()
    }


class Write(ActionOptions):
    """Files to make or replace, along with their folders."""

    write: Files = Field(min_length=1, max_length=MAX_FILES)
    cwd: str | None = None
    user: str | None = None
    timeout: Timeout = Field(60, description="Seconds for all its files. Unless given, it is for each alone.")


class Patch(ActionOptions):
    """A unified diff. All of it is applied, or none."""

    patch: str = Field(max_length=MAX_PATCH)
    cwd: str | None = None
    user: str | None = None
    timeout: Timeout = Field(60, description="Seconds for all its files. Unless given, it is for each alone.")


class Session(ActionOptions):
    """Input to a shell or to Python, whose state stays in the node."""

    session: Literal["shell", "python"]
    input: str = Field(max_length=MAX_INPUT)
    name: Name = Field("main", description="Tells sessions of one kind apart.")
    timeout: Timeout = Field(60, description="Seconds, after which it is interrupted.")
    seed: Seed | None = Field(None, description="Reseeds the session's generators first.")
    bashrc: bool = Field(False, description="A shell reads ~/.bashrc first, once. Python starts with what that sets.")
    merge_stderr: bool = Field(False, description="Put a shell's stderr into stdout, in the order written.")

    @model_validator(mode="after")
    def _mergeable(self) -> Self:
        if self.merge_stderr and self.session != "shell":
            raise ValueError("merge_stderr is for commands and shell sessions; in Python, run `os.dup2(1, 2)`")
        return self


class Agent(ActionOptions):
    """A program that calls a model. It runs until its first call, which is held for a `reply`, or until it exits."""

    agent: Command
    cwd: str | None = None
    env: Environment | None = None
    user: str | None = None
    stdin: str | None = None
    timeout: Timeout = Field(60, description="Seconds for this step, after which its process group is killed.")
    seed: Seed | None = Field(None, description="Sets TREESEARCH_SEED and PYTHONHASHSEED.")
    bashrc: bool = Field(False, description="Run it under a bash that has read ~/.bashrc, or `sh` if there is no bash.")
    merge_stderr: bool = Field(False, description="Put stderr into stdout, in the order written.")


class Reply(ActionOptions):
    """The answer to an agent's held call. The agent runs on until its next call, or until it exits."""

    reply: dict[str, Any] | None = Field(
        description="The whole body, which becomes a stream if one was asked for. Null runs on where no call is held."
    )
    status: int = Field(200, ge=200, le=599, description="With another, the body is sent as it is.")
    timeout: Timeout = Field(60, description="Seconds for this step, after which the agent's process group is killed.")

    @field_validator("reply")
    @classmethod
    def _within_limit(cls, body: dict[str, Any] | None) -> dict[str, Any] | None:
        if json_size(body) > MAX_MODEL_BODY:
            raise ValueError(f"a reply is limited to {MAX_MODEL_BODY >> 20} MiB of JSON")
        return body


class Noop(ActionOptions):
    """A node in its parent's state, for a turn in which nothing was run. It needs no VM."""

    noop: Literal[True]


class Sequence(ActionOptions):
    """Several actions that make one node."""

    sequence: list[Annotated["Action", BeforeValidator(_as_step)]] = Field(min_length=1, max_length=1000)
    keep_going: bool = Field(False, description="Go on after a step fails.")
    timeout: Timeout = Field(60, description="For each step that has none.")
    seed: Seed | None = Field(None, description="For each step that takes one and has none.")

    _few = field_validator("sequence", mode="before")(few_actions)

    @model_validator(mode="after")
    def _options_only_on_the_sequence(self) -> Self:
        options = ActionOptions.model_fields
        given = (step for step in self.sequence if not step.model_fields_set.isdisjoint(options))
        if any(step.model_dump(include=set(options), exclude_defaults=True) for step in given):
            raise ValueError(f"put {', '.join(options)} on the sequence, not on its steps")
        return self


def _kind(action: Any) -> str | None:
    fields = vars(action) if isinstance(action, ActionOptions) else action if isinstance(action, dict) else ()
    kinds = [kind for kind in KINDS if kind in fields]
    return f"<{kinds[0]}>" if len(kinds) == 1 else None


Action = Annotated[
    Annotated[Run, Tag("<run>")]
    | Annotated[Write, Tag("<write>")]
    | Annotated[Patch, Tag("<patch>")]
    | Annotated[Session, Tag("<session>")]
    | Annotated[Sequence, Tag("<sequence>")]
    | Annotated[Noop, Tag("<noop>")]
    | Annotated[Agent, Tag("<agent>")]
    | Annotated[Reply, Tag("<reply>")],
    Discriminator(
        _kind,
        custom_error_type="unknown_action",
        custom_error_message=f"an action is an object with exactly one of {', '.join(KINDS)}",
    ),
]
Sequence.model_rebuild()


def starts_agent(action: Action) -> bool:
    return any(map(starts_agent, action.sequence)) if isinstance(action, Sequence) else isinstance(action, Agent)


class Observation(Record):
    """What an action gave. A command that failed or timed out is one of these, and not an error."""

    stdout: str = ""
    stderr: str = ""
    exit_code: int = 0
    timed_out: bool = False
    truncated: bool = Field(False, description="A stream was over 1 MiB, so only its head and tail are here.")
    duration_ms: Finite = 0
    stdout_base64: str | None = Field(None, description="The exact bytes, where they are not UTF-8.")
    stderr_base64: str | None = Field(None, description="The exact bytes, where they are not UTF-8.")
    restarted: bool = Field(False, description="The session had ended, so this input ran in a new one.")
    exit_codes: list[int] | None = Field(None, description="Of a sequence: one for each step that ran.")
    steps: "list[Observation] | None" = Field(None, description="Of a sequence: each step's own, with less output.")
    dropped: int = Field(0, description="Of a checkpoint: how many of its earliest actions are not kept.")
    unfinished: bool = Field(False, description="Of a checkpoint or its step: a command had not been seen to end.")
    request: dict[str, Any] | None = Field(None, description="The body of the agent's call that the step ended in.")
    request_path: ModelPath | None = Field(None, description="Which API that call is to.")

    @classmethod
    def of(cls, stdout: bytes = b"", stderr: bytes = b"", **fields: Any) -> "Observation":
        for name, data in (("stdout", stdout), ("stderr", stderr)):
            fields[name] = data.decode(errors="replace")
            fields[f"{name}_base64"] = None if fields[name].encode() == data else base64.b64encode(data).decode()
        return cls(**fields)

    def clipped(self, limit: int) -> "Observation":
        """With at most `limit` bytes of each stream, and without its own steps or its request."""
        streams, half = (self.stdout_bytes, self.stderr_bytes), limit // 2
        kept = [data if len(data) <= limit else data[:half] + data[len(data) - half :] for data in streams]
        fields: dict[str, Any] = dict(self)
        fields |= dict.fromkeys(("steps", "request", "request_path"))
        fields["truncated"] = self.truncated or tuple(kept) != streams
        return self.of(**fields | {"stdout": kept[0], "stderr": kept[1]})

    @property
    def stdout_bytes(self) -> bytes:
        """Exactly as it was written."""
        return base64.b64decode(self.stdout_base64) if self.stdout_base64 else self.stdout.encode()

    @property
    def stderr_bytes(self) -> bytes:
        """Exactly as it was written."""
        return base64.b64decode(self.stderr_base64) if self.stderr_base64 else self.stderr.encode()
