"""What a grader is, and what it finds."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from treesearch.errors import TreesearchError
from treesearch.models import actions
from treesearch.models.actions import MAX_FILES, MAX_INPUT, GuestPath, Observation, Run, Session
from treesearch.models.fields import Name, Record, Request

LEFT_OUT = (
    *("conftest.py", "pytest.py", "pytest", "pytest.ini", ".pytest.ini", "pytest.toml", ".pytest.toml", "tox.ini"),
    *("sitecustomize", "sitecustomize.*", "usercustomize", "usercustomize.*", "*.pth", "*.dist-info", "*.egg-info"),
    *("__pycache__", "*.pyc", ".pytest_cache", "_pytest", "_pytest.py", ".git"),
)
"""What Python, pytest or git would run or obey unasked."""


class NoReward(TreesearchError):
    """The grader left no score that can be used. That is not a score of 0."""

    code, type = 422, "no_reward"


class Grader(Request):
    run: actions.Command
    session: Literal["shell", "python"] | None = Field(None, description="Give `run` to this session, as its input.")
    files: actions.Files = Field(default_factory=dict, max_length=MAX_FILES, description="Written before `run`.")
    mode: Literal["fork", "clean"] = "fork"
    paths: list[GuestPath] = Field(default_factory=list, max_length=1000, description="Copied from the node.")
    base: str | None = Field(None, description="The ancestor to copy them into: the tree's origin unless given.")
    exclude: list[GuestPath] = Field(default_factory=list, max_length=1000, description="More globs to leave out.")
    ports: list[Annotated[int, Field(ge=1, le=65535)]] = Field(
        default_factory=list, max_length=64, description="TCP ports of localhost that lead to a fork of the node."
    )
    reward_file: GuestPath | list[GuestPath] | None = Field(None, description="The first that exists is read.")
    name: Name = Field("reward", description="The score's name. Only `reward` sets the node's reward.")
    combine: Literal["mean", "min"] | None = Field(None, description="Makes the score of several, if none is `name`.")
    timeout: actions.Timeout = 600
    cwd: str | None = None
    env: actions.Environment | None = None
    user: str | None = None
    bashrc: bool = Field(False, description="Run in the environment that the template's, or `base`'s, ~/.bashrc gives.")
    record: bool = Field(True, description="Store the scores on the node.")

    @model_validator(mode="after")
    def _fits_the_mode(self) -> Self:
        if self.mode == "clean" and not (self.paths or self.ports):
            raise ValueError("clean mode needs `paths`, the files and folders to take from the node, or `ports`")
        if self.mode == "fork" and (self.paths or self.ports or self.base or self.exclude):
            raise ValueError('`paths`, `ports`, `base` and `exclude` apply only with mode="clean"')
        if self.session and (self.cwd or self.env or self.user or not isinstance(self.run, str)):
            raise ValueError("a session has its own `cwd`, `env` and `user`, and takes `run` as text")
        if self.session and len(self.run) > MAX_INPUT:
            raise ValueError(f"a session's input is limited to {MAX_INPUT:,} characters; put the code in `files`")
        if self.session and self.bashrc:
            raise ValueError("a session has its own environment, so `bashrc` does not apply to it")
        return self

    @property
    def action(self) -> Run | Session:
        if self.session:
            return Session(session=self.session, input=str(self.run), timeout=self.timeout)
        return Run(run=self.run, cwd=self.cwd, env=self.env, user=self.user, timeout=self.timeout)

    @property
    def reward_files(self) -> list[str]:
        return [self.reward_file] if isinstance(self.reward_file, str) else self.reward_file or []


class Grade(Record):
    """What a grader found. `observation` is the grader's own."""

    reward: float
    scores: dict[str, float]
    observation: Observation
