"""Carrying out an action. This runs inside the Worker, next to the VM."""

import time
from collections.abc import Awaitable, Callable
from typing import Any

from envd.client import EnvdClient
from envd.features import Outdated
from envd.protocol import Disconnected, Refused
from treesearch.errors import Unreachable
from treesearch.guest.client import EnvdOperations
from treesearch.guest.commands import run_command
from treesearch.guest.files import GuestFiles, content_of, within
from treesearch.guest.patch.changes import BadPatch
from treesearch.guest.patch.draft import apply_patch
from treesearch.guest.processes import GRACE
from treesearch.guest.rpc import with_deadline
from treesearch.models.actions import MAX_OUTPUT, Action, Noop, Observation, Patch, Run, Sequence, Session, Write

Waited = Callable[[], Awaitable[float]]
"""The seconds that the guest's disk has so far waited for other machines."""


async def execute(envd: EnvdClient, action: Action, waited: Waited | None = None) -> Observation:
    if isinstance(action, Noop):
        return Observation()
    if isinstance(action, Sequence):
        return await _sequence(envd, action, waited)
    before = await waited() if waited else 0
    try:
        if isinstance(action, Run | Session):
            seen = await run_command(EnvdOperations(envd.call).processes, action)
        else:
            seen = await _edit(envd, action)
    except Disconnected:  # A guest whose read stalls for long enough looks hung.
        if waited:
            _blame_fetches(await waited() - before, action.timeout)
        raise
    if seen.timed_out and waited:
        _blame_fetches(await waited() - before, action.timeout)
    return seen


def _blame_fetches(lost: float, timeout: float) -> None:
    """A tenth of the timeout is too much to lose. A short one may lose more, since any cold start fetches a little."""
    if lost > min(max(timeout / 10, 1), timeout / 2):
        raise Unreachable(
            f"the action did not end within its {timeout:g} s, but its disk waited {lost:.1f} s for blocks from "
            "a repository, a registry or another host; try again"
        )


async def _edit(envd: EnvdClient, action: Write | Patch) -> Observation:
    """These actions run no program of the guest's."""
    files = EnvdOperations(with_deadline(envd.call, action.timeout + GRACE)).files
    began = time.perf_counter()
    try:
        report = await (_write(files, action) if isinstance(action, Write) else apply_patch(files, action))
        observation = Observation(stdout=report[:MAX_OUTPUT], truncated=len(report) > MAX_OUTPUT)
    except Outdated:
        raise
    except (Refused, BadPatch) as error:
        observation = Observation.of(stderr=f"{error}\n".encode(errors="replace")[:MAX_OUTPUT], exit_code=1)
    observation.duration_ms = (time.perf_counter() - began) * 1000
    return observation


async def _write(files: GuestFiles, action: Write) -> str:
    for path, file in action.write.items():
        await files.write(within(action.cwd, path), *content_of(file), action.user)
    return ""


async def _sequence(envd: EnvdClient, action: Sequence, waited: Waited | None) -> Observation:
    streams, codes, fields = (bytearray(), bytearray()), list[int](), dict[str, Any](duration_ms=0, steps=[])
    for step in action.sequence:
        unset = type(step).model_fields.keys() - step.model_fields_set
        inherited = {name: getattr(action, name) for name in {"timeout", "seed"} & unset}
        seen = await execute(envd, step.model_copy(update=inherited), waited)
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
