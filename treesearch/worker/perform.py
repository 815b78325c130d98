"""Carrying out an action through envd."""

from typing import Any

from pydantic import BaseModel, Field, ValidationError

from envd.client import Client
from envd.protocol import Disconnected, Refused
from treesearch.actions import MAX_OUTPUT, Action, Observation, Run
from treesearch.errors import InvalidRequest
from treesearch.fields import Finite

_GRACE = 30
"""Seconds past a command's timeout after which the guest counts as hung."""


class _Outcome(BaseModel, strict=True):
    """A guest can say anything, so its reply is checked like a request."""

    stdout: bytes = Field(max_length=2 * MAX_OUTPUT)
    stderr: bytes = Field(max_length=2 * MAX_OUTPUT)
    exit_code: int = Field(ge=-1, le=255)
    timed_out: bool
    truncated: bool
    duration_ms: Finite


async def perform(envd: Client, action: Action) -> Observation:
    return await _run(envd, action)


async def _run(envd: Client, action: Run) -> Observation:
    argv = ["/bin/sh", "-c", action.run] if isinstance(action.run, str) else action.run
    options = action.model_dump(include={"cwd", "env", "user", "timeout"}, exclude_none=True)
    if action.stdin:
        options["stdin"] = action.stdin.encode()
    try:
        return _observation(await envd.call("run", action.timeout + _GRACE, argv=argv, limit=MAX_OUTPUT, **options))
    except Refused as error:
        raise InvalidRequest(f"the command could not start: {error}") from error


def _observation(reply: Any) -> Observation:
    try:
        return Observation.of(**dict(_Outcome.model_validate(reply)))
    except ValidationError as error:
        raise Disconnected("envd's reply is malformed") from error
