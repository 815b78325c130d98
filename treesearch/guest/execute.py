"""Carrying out an action. This runs inside the Worker, next to the VM."""

import math
import time
from collections.abc import Awaitable, Callable
from typing import Any

from envd.client import EnvdClient
from envd.features import Outdated
from envd.protocol import Disconnected, Refused
from treesearch.guest.agents import run_agent
from treesearch.guest.client import EnvdOperations
from treesearch.guest.commands import run_command
from treesearch.guest.files import GuestFiles, content_of, within
from treesearch.guest.patch.changes import BadPatch
from treesearch.guest.patch.draft import apply_patch
from treesearch.guest.processes import GRACE
from treesearch.guest.rpc import TimeLimit, with_deadline
from treesearch.models.actions import (
    MAX_OUTPUT,
    Action,
    Agent,
    Noop,
    Observation,
    Patch,
    Reply,
    Run,
    Sequence,
    Session,
    Write,
)

_KILLED = 137
"""The exit code of a command that timed out."""

Blame = Callable[[float, float, bool], Awaitable[None]]
"""Raises if the host is why an action ran out of time.

It is told when the action began, its timeout, and whether the host's event loop has to keep it going.
"""


async def execute(envd: EnvdClient, action: Action, blame: Blame | None = None) -> Observation:
    if isinstance(action, Noop):
        return Observation()
    if isinstance(action, Sequence):
        return await _sequence(envd, action, blame)
    began = time.monotonic()
    try:
        if isinstance(action, Run | Session):
            seen = await run_command(EnvdOperations(envd.call).processes, action)
        elif isinstance(action, Agent | Reply):
            seen = await run_agent(envd, action)
        else:
            seen = await _edit(envd, action)
    except Disconnected:  # A guest that is kept waiting for long enough looks hung.
        if blame:
            await blame(began, action.timeout, True)
        raise
    if seen.timed_out and blame:
        await blame(began, action.timeout, not isinstance(action, Run | Session))
    return seen


async def _edit(envd: EnvdClient, action: Write | Patch) -> Observation:
    """These actions run no program of the guest's. The default timeout is for each call, so that any size fits."""
    seconds = action.timeout if "timeout" in action.model_fields_set else math.inf
    limit = TimeLimit(with_deadline(envd.call, action.timeout + GRACE), envd.clock, seconds)
    files, began = EnvdOperations(limit.call).files, time.perf_counter()
    try:
        report = await (_write(files, action) if isinstance(action, Write) else apply_patch(files, action, limit.lift))
        observation = Observation(stdout=report[:MAX_OUTPUT], truncated=len(report) > MAX_OUTPUT)
    except Outdated:
        raise
    except (Refused, BadPatch) as error:
        observation = Observation.of(stderr=f"{error}\n".encode(errors="replace")[:MAX_OUTPUT], exit_code=1)
    except TimeoutError as error:
        said = f"timed out after {seconds:g} s; {str(error) or 'no file was changed'}\n"
        observation = Observation(stderr=said, exit_code=_KILLED, timed_out=True)
    observation.duration_ms = (time.perf_counter() - began) * 1000
    return observation


async def _write(files: GuestFiles, action: Write) -> str:
    for done, (path, file) in enumerate(action.write.items()):
        try:
            await files.write(within(action.cwd, path), *content_of(file), action.user)
        except TimeoutError:
            raise TimeoutError(f"the first {done} of {len(action.write)} files were written") from None
    return ""


async def _sequence(envd: EnvdClient, action: Sequence, blame: Blame | None) -> Observation:
    streams, codes, fields = (bytearray(), bytearray()), list[int](), dict[str, Any](duration_ms=0, steps=[])
    for step in action.sequence:
        unset = type(step).model_fields.keys() - step.model_fields_set
        inherited = {name: getattr(action, name) for name in {"timeout", "seed"} & unset & action.model_fields_set}
        seen = await execute(envd, step.model_copy(update=inherited), blame)
        codes.append(seen.exit_code)
        fields["steps"].append(seen.clipped(MAX_OUTPUT // 2 // len(action.sequence)))
        fields["duration_ms"] += seen.duration_ms
        fields |= {"request": seen.request, "request_path": seen.request_path}
        fields |= {flag: True for flag in ("timed_out", "truncated", "restarted") if getattr(seen, flag)}
        for stream, more in zip(streams, (seen.stdout_bytes, seen.stderr_bytes), strict=True):
            stream += more
            if len(stream) > MAX_OUTPUT:
                del stream[MAX_OUTPUT // 2 : -MAX_OUTPUT // 2]
                fields["truncated"] = True
        if seen.exit_code and not action.keep_going:
            break
    return Observation.of(*map(bytes, streams), exit_code=next(filter(None, codes), 0), exit_codes=codes, **fields)
