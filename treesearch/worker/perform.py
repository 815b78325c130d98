"""Carrying out an action through envd."""

import time
from typing import Any

from envd.client import Client
from envd.features import Outdated
from envd.protocol import Refused
from treesearch.actions import MAX_OUTPUT, Action, Noop, Observation, Patch, Run, Sequence, Session, Write
from treesearch.worker import editing
from treesearch.worker.patches import BadPatch
from treesearch.worker.starting import GRACE, observe


async def perform(envd: Client, action: Action) -> Observation:
    match action:
        case Run() | Session():
            return await observe(envd, action)
        case Sequence():
            return await _sequence(envd, action)
        case Noop():
            return Observation()
        case _:
            return await _edit(envd, action)


async def _edit(envd: Client, action: Write | Patch) -> Observation:
    async def call(operation: str, **arguments: Any) -> Any:
        return await envd.call(operation, action.timeout + GRACE, **arguments)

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
