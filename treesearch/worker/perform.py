"""Carrying out an action through envd."""

import time
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from envd.client import Client
from envd.features import Outdated
from envd.protocol import Disconnected, Refused
from treesearch.actions import MAX_OUTPUT, Action, Noop, Observation, Patch, Run, Sequence, Session, Write
from treesearch.errors import InvalidRequest
from treesearch.fields import Finite
from treesearch.worker import editing, sessions, shells
from treesearch.worker.patches import BadPatch

_GRACE = 30
"""Seconds past an action's timeout after which the guest counts as hung."""


class _Outcome(BaseModel, strict=True):
    """A guest can say anything, so its reply is checked like a request."""

    stdout: bytes = Field(max_length=2 * MAX_OUTPUT)
    stderr: bytes = Field(max_length=2 * MAX_OUTPUT)
    exit_code: int = Field(ge=-1, le=255)
    timed_out: bool
    truncated: bool
    duration_ms: Finite
    restarted: bool = False


async def perform(envd: Client, action: Action) -> Observation:
    match action:
        case Run():
            return await _observe(envd, "run", action, _command(action))
        case Session():
            return await _observe(envd, "session", action, sessions.arguments(action))
        case Sequence():
            return await _sequence(envd, action)
        case Noop():
            return Observation()
        case _:
            return await _edit(envd, action)


def _command(action: Run) -> dict[str, Any]:
    options = action.model_dump(include={"cwd", "env", "user"}, exclude_none=True)
    options["argv"] = shells.command_line(action.run, bashrc=action.bashrc, merge_stderr=action.merge_stderr)
    if action.stdin:
        options["stdin"] = action.stdin.encode()
    if action.seed is not None:
        options["env"] = dict.fromkeys(("TREESEARCH_SEED", "PYTHONHASHSEED"), str(action.seed)) | (action.env or {})
    return options


async def _observe(envd: Client, operation: str, action: Run | Session, arguments: dict[str, Any]) -> Observation:
    try:
        reply = await envd.call(
            operation, action.timeout + _GRACE, timeout=action.timeout, limit=MAX_OUTPUT, **arguments
        )
        outcome = _Outcome.model_validate(reply)
    except Outdated:
        raise
    except Refused as error:
        raise InvalidRequest(f"the command could not start: {error}") from error
    except ValidationError as error:
        raise Disconnected("envd's reply is malformed") from error
    if action.merge_stderr:  # What is left there came from envd, or from a shell that could not parse the line.
        outcome.stdout, outcome.stderr = outcome.stdout + outcome.stderr, b""
    return Observation.of(**dict(outcome))


async def _edit(envd: Client, action: Write | Patch) -> Observation:
    async def call(operation: str, **arguments: Any) -> Any:
        return await envd.call(operation, action.timeout + _GRACE, **arguments)

    began = time.perf_counter()
    try:
        report = await (editing.write(call, action) if isinstance(action, Write) else editing.patch(call, action))
        observation = Observation(stdout=report[:MAX_OUTPUT], truncated=len(report) > MAX_OUTPUT)
    except Outdated:
        raise
    except (Refused, BadPatch) as error:
        observation = Observation.of(stderr=f"{error}\n".encode(errors="replace")[:MAX_OUTPUT], exit_code=1)
    observation.duration_ms = (time.perf_counter() - began) * 1000
    return observation


async def _sequence(envd: Client, action: Sequence) -> Observation:
    streams, codes, fields = (bytearray(), bytearray()), list[int](), dict[str, Any](duration_ms=0, steps=[])
    for step in action.sequence:
        unset = type(step).model_fields.keys() - step.model_fields_set
        inherited = {name: getattr(action, name) for name in {"timeout", "seed"} & unset}
        seen = await perform(envd, step.model_copy(update=inherited))
        codes.append(seen.exit_code)
        fields["steps"].append(seen.clipped(MAX_OUTPUT // 2 // len(action.sequence)))
        fields["duration_ms"] += seen.duration_ms
        fields |= {flag: True for flag in ("timed_out", "truncated", "restarted") if getattr(seen, flag)}
        for stream, more in zip(streams, (seen.stdout_bytes, seen.stderr_bytes), strict=True):
            stream += more
            if len(stream) > MAX_OUTPUT:
                del stream[MAX_OUTPUT // 2 : -MAX_OUTPUT // 2]
                fields["truncated"] = True
        if seen.exit_code and not action.keep_going:
            break
    return Observation.of(*map(bytes, streams), exit_code=next(filter(None, codes), 0), exit_codes=codes, **fields)
