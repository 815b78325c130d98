"""The bodies of the API's requests, other than a bare action."""

import base64
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, NamedTuple, Self

from pydantic import BeforeValidator, Field, WrapValidator, model_validator

from treesearch.models.actions import Action, Command, Environment, few_actions
from treesearch.models.fields import Count, Finite, Key, Metadata, Name, Request, RuntimeName, Score
from treesearch.models.network import Network
from treesearch.models.records import Budget, Ending

MAX_BATCH = 4096
MAX_TRAINER_STATE = 16 << 20


class _OneOf(Request):
    choices: ClassVar[tuple[str, ...]]

    @model_validator(mode="after")
    def _exactly_one(self) -> Self:
        if sum(getattr(self, name) is not None for name in self.choices) != 1:
            raise ValueError(f"give exactly one of {', '.join(self.choices)}")
        return self


class TreeSettings(Request):
    """What is left out stays as it is."""

    budget: Budget | None = None
    network: Network | bool | None = Field(None, description="True opens the internet; false, the default, nothing.")
    metadata: Metadata | None = Field(None, description="Merged, key by key.")


class OpenTree(TreeSettings):
    name: Name | None = None
    template: Name | None = Field(None, description="`base` unless given.")
    runtime: RuntimeName | None = Field(None, description="What runs its guests; the server's default unless given.")


class UpdateTree(TreeSettings):
    spend: Score = Field(0, ge=0, description="Cost to add, beyond what actions report.")


class Expand(Request):
    actions: Annotated[list[Action], BeforeValidator(few_actions)]


Private = Annotated[
    bool | None,
    Field(description="Whether traffic to its ports needs a token. Unless given, in every project but the default."),
]


class BatchItem(Request):
    node: str
    action: Action


class Batch(Request):
    items: Annotated[list[BatchItem], BeforeValidator(few_actions)] = Field(min_length=1, max_length=MAX_BATCH)
    id: Annotated[Key, Field(pattern=r"^[\w.-]+$")] | None = Field(None, description="A name to cancel it by.")


StartKey = Annotated[Key | None, Field(description="Per project. A retry under the same key gets the same sandboxes.")]


class Forks(Request):
    """`warm` makes no sandbox, so it heeds only `count`. A fork is as private as its original unless told otherwise."""

    count: int = 1
    key: StartKey = None
    private: Private = None


class Warm(Forks):
    up_to: int | None = Field(
        None, ge=1, description="Stop once this many forks are ready, hot ones included, and use only spare slots."
    )


class Rollback(Request):
    node: str


class UpdateNode(Request):
    """Only the fields that are sent change. Null clears one."""

    reward: Score | None = None
    scores: dict[Name, Score] | None = Field(None, max_length=1000, description="Merged, key by key.")
    prior: Score | None = None
    estimate: Score | None = None
    terminal: Ending | bool | None = Field(None, description="True means `terminated`.")
    pinned: bool = False
    metadata: Metadata | None = Field(None, description="Merged, key by key.")


class NewScore(Request):
    reward: Score | None
    estimate: Score
    terminal: Ending | None


class _SmallScore(NamedTuple):
    reward: float | None
    estimate: float
    terminal: Ending | None


def _made_small(scores: Any, validate: Callable[[Any], dict[str, NewScore]]) -> Any:
    """In place and one by one, since a regrade has a score for each node of a tree, and a model takes 500 bytes."""
    if not isinstance(scores, dict):
        return validate(scores)
    for node, given in scores.items():
        new = validate({node: given})[node]
        scores[node] = _SmallScore(new.reward, new.estimate, new.terminal)
    return scores


class Regrade(Request):
    name: Name = Field("reward", description="Any other name sets that one of `scores`, and nothing else.")
    nodes: Annotated[dict[str, NewScore], WrapValidator(_made_small)] = Field(
        description="By id. Every other node of the tree loses this score."
    )


class TakeLease(Request):
    seconds: Finite = Field(300, gt=0, le=86400)


class Backup(Request):
    value: Score
    key: Key | None = Field(None, description="Per tree. A backup under a key counts once, however often it is sent.")
    lease: Key | None = Field(None, description="Ended by the backup, and its key if it has no other.")
    discount: Finite = Field(1, ge=-1, le=1, description="Applied at each step up; -1 suits two players.")
    path: list[str] | None = Field(None, description="The nodes to update, root first, if the way led through links.")


class Link(_OneOf):
    to: str | None = None
    key: Key | None = Field(None, description="Link to the first node of the tree that declared this key.")
    paths: list[str] | None = Field(None, min_length=1, max_length=100, description="Use these files' hash as the key.")
    choices = "to", "key", "paths"


class Prune(Request):
    purge: bool = Field(False, description="Delete the records too.")
    dry_run: bool = False


class PruneNode(Prune):
    subtree: bool = Field(True, description="False drops this node's snapshot alone; its descendants stay restorable.")
    only: list[Key] | None = Field(None, description="If it would take any node but these, it takes none, with 409.")


class PruneTree(Prune, _OneOf):
    keep_best: Count | None = Field(None, ge=1, description="Keep the paths to this many of the best nodes.")
    reroot: str | None = Field(None, description="Keep this node's subtree, and make it the root.")
    max_bytes: Count | None = Field(None, description="Drop the least valuable snapshots until the tree fits.")
    choices = "keep_best", "reroot", "max_bytes"


class TrainerState(Request):
    data: str = Field(
        max_length=MAX_TRAINER_STATE * 4 // 3 + 4, pattern=r"^[A-Za-z0-9+/]*={0,2}$", description="Base64."
    )
    version: Count = Field(description="The version that this replaces; 0 at first.")


def _from_base64(text: Any) -> bytes:
    try:
        return base64.b64decode(text, validate=True)
    except (TypeError, ValueError):
        raise ValueError("give it as base64") from None


class TerminalSize(Request):
    cols: int = Field(ge=1, le=65535)
    rows: int = Field(ge=1, le=65535)


class StartProcess(Request):
    run: Command = Field(description="A shell line, run by `/bin/sh -c`, or a program and its arguments.")
    cwd: str | None = None
    env: Environment = Field(default_factory=dict)
    user: str | None = None
    stdin: bool = Field(False, description="Keep its standard input open. Otherwise it reads /dev/null.")
    terminal: TerminalSize | None = Field(None, description="Give it a terminal in place of its three pipes.")
    name: Name | None = Field(None, description="If a running process has this name, attach to it and start none.")


class ControlProcess(Request):
    """What is given is done, in this order."""

    terminal: TerminalSize | None = None
    stdin: Annotated[bytes, BeforeValidator(_from_base64)] | None = Field(None, description="Base64.")
    close_stdin: bool = Field(False, description="On a terminal, this types Ctrl-D.")
    signal: int | None = Field(None, ge=1, le=64, description="A Linux signal's number, for its process group.")
