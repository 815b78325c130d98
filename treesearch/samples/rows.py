"""One group's trajectories as rows of tokens."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from math import isfinite
from statistics import fmean
from typing import Any

from treesearch.errors import InvalidRequest
from treesearch.models.records import NodeRecord
from treesearch.models.tokens import StepTokens, tokens_of
from treesearch.samples.advantages import Advantage, Trajectory, method_of

Sample = dict[str, Any]

_SEARCH_KEY = re.compile(r"[0-9a-f]{16}/\d+")
"""A node's id and an action's number. In a tree that was loaded from an archive, no node has that id."""


@dataclass(frozen=True)
class SampleOptions:
    advantage: str | Advantage = "grpo"
    shared_prefix: str = "once"
    gamma: float = 1
    score: str | None = None

    def __post_init__(self) -> None:
        if self.shared_prefix not in ("once", "each"):
            raise InvalidRequest(f"shared_prefix is 'once' or 'each', not {self.shared_prefix!r}")
        if not 0 <= self.gamma <= 1:
            raise InvalidRequest(f"gamma must be from 0 to 1, not {self.gamma}")
        method_of(self.advantage, self.gamma)


def trajectories_in(nodes: list[NodeRecord]) -> list[Trajectory]:
    """Of a tree's nodes, oldest first."""
    by_id, parents = {node.id: node for node in nodes}, {node.parent for node in nodes}

    def up_from(node: NodeRecord) -> Iterator[NodeRecord]:
        while node.parent:
            yield node
            node = by_id[node.parent]

    return [list(up_from(node))[::-1] for node in nodes if node.parent and node.id not in parents]


def samples_of(group: list[Trajectory], options: SampleOptions) -> list[Sample]:
    tokens = {id: tokens_of(node) for id, node in {node.id: node for each in group for node in each}.items()}
    advantages = _advantages([each for each in group if _reward(each[-1]) is not None], options)
    return [row for each in group for row in _rows(each, tokens, advantages.get(each[-1].id, {}))]


def _ending(leaf: NodeRecord) -> str:
    """A search visits a leaf once it is done with it, so one of its own that has no visit was left half way."""
    abandoned = _SEARCH_KEY.fullmatch(leaf.key or "") and not leaf.visits
    return leaf.terminal or ("unfinished" if abandoned else "open")


def _reward(leaf: NodeRecord) -> float | None:
    return None if _ending(leaf) in ("errored", "unfinished") else leaf.reward


def _advantages(group: list[Trajectory], options: SampleOptions) -> dict[str, dict[str, float]]:
    """By leaf, then by step. A step that is left out is masked."""
    given = list(method_of(options.advantage, options.gamma)(group)) if group else []
    if len(given) != len(group):
        raise InvalidRequest(f"the advantage function gave {len(given)} results for {len(group)} trajectories")
    by_leaf = {each[-1].id: _by_step(each, values) for each, values in zip(group, given, strict=True)}
    if options.shared_prefix == "each":
        return by_leaf
    shared = defaultdict[str, list[float]](list)
    for steps in by_leaf.values():
        for node, value in steps.items():
            shared[node].append(value)
    return {leaf: {it: fmean(shared.pop(it)) for it in steps if it in shared} for leaf, steps in by_leaf.items()}


def _by_step(trajectory: Trajectory, values: Any) -> dict[str, float]:
    with suppress(TypeError, ValueError):
        plain = values.tolist() if hasattr(values, "tolist") else values  # NumPy's and torch's.
        numbers = [*map(float, plain if isinstance(plain, list | tuple) else [plain] * len(trajectory))]
        if all(map(isfinite, numbers)):
            return {node.id: number for node, number in zip(trajectory, numbers, strict=True)}
    wanted = f"a finite number, or one for each of its {len(trajectory)} steps"
    raise InvalidRequest(f"the advantage of the path to {trajectory[-1].id} must be {wanted}, not {values!r:.100}")


def _rows(trajectory: Trajectory, tokens: dict[str, StepTokens | None], advantages: dict[str, float]) -> list[Sample]:
    leaf, rows, sequence = trajectory[-1], list[Sample](), list[int]()
    for node in trajectory:
        if not (step := tokens[node.id]) or not (prompt := step.prompt(sequence)):
            continue
        if not rows or prompt[: len(sequence)] != sequence:
            rows.append({"prompt_ids": prompt, "response_ids": [], "response_mask": [], "logprobs": []})
            rows[-1] |= {"advantages": [], "nodes": [], "reward": _reward(leaf), "ending": _ending(leaf)}
            rows[-1] |= {"tree": leaf.tree, "leaf": leaf.id}
            sequence = prompt
        row = rows[-1]
        row["nodes"].append(node.id)
        for token in prompt[len(sequence) :]:
            _append(row, token)
        for at, token in enumerate(step.completion_ids):
            logprob = step.logprobs[at] if step.logprobs else None
            if step.logprobs and logprob is None:
                _append(row, token)
            else:
                _append(row, token, logprob, advantages.get(node.id))
        sequence = prompt + step.completion_ids
    return [row for row in rows[:-1] if any(row["response_mask"])] + rows[-1:]


def _append(row: Sample, token: int, logprob: float | None = 0.0, advantage: float | None = None) -> None:
    row["response_ids"].append(token)
    row["response_mask"].append(int(advantage is not None))
    row["logprobs"].append(logprob)
    row["advantages"].append(advantage or 0.0)
