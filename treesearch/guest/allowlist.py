"""Holding a tree's actions to the programs that its template allows."""

from collections.abc import Iterator

from treesearch.errors import Forbidden
from treesearch.models.actions import Action, Agent, Run, Sequence, Session

_INTERPRETERS = {"shell": "/bin/sh", "python": "python3"}


def require_allowed(action: Action, allowed: list[str] | None) -> None:
    if allowed is None:
        return
    for program in _programs(action):
        if program not in allowed:
            raise Forbidden(f"this template runs only {', '.join(allowed or ['no program'])}, not {program[:200]!r}")


def _programs(action: Action) -> Iterator[str]:
    if isinstance(action, Run | Session | Agent) and action.bashrc:
        yield "/bin/sh"  # The file can run anything.
    match action:
        case Run(run=command) | Agent(agent=command):
            yield "/bin/sh" if isinstance(command, str) else command[0]
        case Session():
            yield _INTERPRETERS[action.session]
        case Sequence():
            for step in action.sequence:
                yield from _programs(step)
