"""What a scorer returns, for searches and for regrading."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any, cast

from treesearch.errors import InvalidRequest
from treesearch.models.actions import Observation
from treesearch.models.records import Ending
from treesearch.sdk.node import Node


@dataclass(frozen=True)
class Score:
    """What a scorer makes of a node."""

    reward: float | None = None
    terminal: Ending | bool = False
    estimate: float | None = None
    """What the search steers by and backs up. Unless given it is the reward, or else 0."""
    scores: Mapping[str, float] = field(default_factory=dict)
    metadata: Mapping[str, Any] = field(default_factory=dict)
    """Added to the node's: a place for what the grader said, which the browser and the exports then have."""


Scorer = Callable[[Node], Score | float]
"""Judges a new node. A bare number is its reward."""


def as_score(result: object) -> Score:
    """With plain numbers, and with its estimate filled in."""
    score = result if isinstance(result, Score) else Score(_number(result))
    reward = None if score.reward is None else _number(score.reward)
    estimate = (reward or 0) if score.estimate is None else _number(score.estimate)
    scores = {name: _number(value) for name, value in score.scores.items()}
    return replace(score, reward=reward, estimate=estimate, scores=scores)


def ending_of(node: Node, score: Score) -> Ending | None:
    """The scorer's, if it names one. Otherwise the policy's, which knows whether the model finished or was cut off."""
    if isinstance(score.terminal, str) and score.terminal:
        return score.terminal
    return own_ending(node) or ("terminated" if score.terminal else None)


def own_ending(node: Node) -> Ending | None:
    """Whether the model or the agent has stopped, whatever a scorer makes of it."""
    if (declared := node.metadata.get("ending")) in ("terminated", "truncated"):
        return cast(Ending, declared)
    if not (seen := node.observation) or seen.request is not None:
        return None
    action = node.action or {}
    while "sequence" in action and seen.exit_codes:  # The last step that ran decides.
        action = action["sequence"][len(seen.exit_codes) - 1]
        seen = seen.steps[-1] if seen.steps else Observation(timed_out=seen.timed_out)
    if "agent" in action:  # No model had a say in it.
        return "errored"
    return ("truncated" if seen.timed_out else "terminated") if "reply" in action else None


def _number(value: Any) -> float:
    number = value.item() if getattr(value, "size", None) == 1 else value  # NumPy's scalars, and arrays of one.
    if not isinstance(number, Real):
        raise InvalidRequest(f"a scorer returns a number or a Score of numbers, not {type(value).__name__}")
    return float(number)
