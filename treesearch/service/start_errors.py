"""Telling a mistake in a request from something that an agent has done to its guest."""

from treesearch.errors import InvalidRequest
from treesearch.models.actions import NOT_STARTED, Action, Observation, Run, Sequence


def require_started(action: Action, seen: Observation | None) -> None:
    """For an action on a template's own state. No agent has been there, so a folder or user that it lacks is a typo."""
    if isinstance(action, Sequence) and seen and seen.steps:
        action, seen = action.sequence[0], seen.steps[0]
    if isinstance(action, Run) and (action.cwd or action.user) and seen and seen.exit_code in (126, 127):
        said = seen.stdout + seen.stderr
        if said.startswith(NOT_STARTED):
            raise InvalidRequest(said.strip())
