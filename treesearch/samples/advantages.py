"""How much better each step did than its peers, by several published methods. docs/exports.md defines them."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from math import isclose, sqrt
from statistics import fmean, stdev
from typing import TypeVar

from treesearch.errors import InvalidRequest
from treesearch.models.agent_calls import content_and_calls, message_in, messages_since_reply
from treesearch.models.records import NodeRecord

Trajectory = list[NodeRecord]
"""The steps from a tree's origin, which is left out, to a leaf."""
Advantage = Callable[[list[Trajectory]], Sequence[float | Sequence[float]]]
"""Gets one group's trajectories, whose leaves all have rewards. Gives each a number, or one for each of its steps."""

K = TypeVar("K", bound=Hashable)


def method_of(advantage: str | Advantage, gamma: float) -> Advantage:
    if callable(advantage):
        return advantage
    methods: dict[str, Advantage] = {"grpo": grpo, "tree_grpo": tree_grpo, "treerl": treerl, "bpo": bpo}
    methods["gigpo"] = partial(gigpo, gamma=gamma)
    if method := methods.get(str(advantage).lower().replace("-", "_")):
        return method
    raise InvalidRequest(f"advantage is {', '.join(methods)} or a function, not {advantage!r}")


def grpo(group: list[Trajectory]) -> list[float]:
    z_score = _z_score([*map(_reward, group)])
    return [z_score(_reward(trajectory)) for trajectory in group]


def tree_grpo(group: list[Trajectory]) -> list[float]:
    rewards = _collect((_tree_of(trajectory), _reward(trajectory)) for trajectory in group)
    z_scores = {tree: _z_score(values) for tree, values in rewards.items()}
    return [z_scores[_tree_of(it)](_reward(it)) + across for it, across in zip(group, grpo(group), strict=True)]


def treerl(group: list[Trajectory]) -> list[list[float]]:
    below = _rewards_below(group)
    values, root = {node: fmean(rewards) for node, rewards in below.items()}, fmean(map(_reward, group))

    def of(node: NodeRecord) -> float:
        value, parent = values[node.id], values.get(str(node.parent), root)
        return (value - root + value - parent) / sqrt(len(below[node.id]))

    return [[*map(of, trajectory)] for trajectory in group]


def bpo(group: list[Trajectory]) -> list[list[float]]:
    values = {node: fmean(rewards) for node, rewards in _rewards_below(group).items()}
    steps = {node.id: node for trajectory in group for node in trajectory}
    # The origins of a group's trees are one state, so their children are all siblings.
    parent = {node.id: node.parent if node.parent in steps else None for node in steps.values()}
    families = _collect((parent[node], value) for node, value in values.items())
    totals = {node: (sum(children), len(children)) for node, children in families.items()}

    def along(trajectory: Trajectory) -> Iterable[float]:
        advantage = 0.0
        for node in trajectory:
            total, siblings = totals[parent[node.id]]
            if siblings > 1:
                advantage = _reward(trajectory) - (total - values[node.id]) / (siblings - 1)
            yield advantage

    return [list(along(trajectory)) for trajectory in group]


def gigpo(group: list[Trajectory], gamma: float) -> list[list[float]]:
    episodes = [sum(node.reward or 0 for node in trajectory) for trajectory in group]
    steps = [[*zip(states, _returns(it, gamma), strict=True)] for it, states in zip(group, _states(group), strict=True)]
    baselines = {state: fmean(returns) for state, returns in _collect(it for each in steps for it in each).items()}
    mean = fmean(episodes)
    return [
        [episode - mean + gain - baselines[state] for state, gain in each]
        for episode, each in zip(episodes, steps, strict=True)
    ]


def _states(group: list[Trajectory]) -> list[list[int]]:
    """A number for the state that each step was taken in. Links make states equal, and so do equal histories."""
    numbers: dict[object, int] = {}
    twins = {node.id: node.link for trajectory in group for node in trajectory if node.link}
    states = {str(trajectory[0].parent): -1 for trajectory in group}
    for node in sorted({node.id: node for it in group for node in it}.values(), key=lambda node: node.depth):
        history = (states[str(node.parent)], _step(node)) if node.action else node.id
        states[node.id] = numbers.setdefault(history, len(numbers))

    def state(node: str) -> int:
        while node in twins:
            node = twins[node]
        return states[node] if node in states else numbers.setdefault(node, len(numbers))

    return [[state(str(node.parent)) for node in trajectory] for trajectory in group]


def _step(node: NodeRecord) -> Hashable:
    """What was done and seen. An agent's reply and its next call have ids that never repeat."""
    seen, reply = node.observation, message_in((node.action or {}).get("reply"))
    if seen and seen.request is not None:
        results = tuple(it["content"] for it in messages_since_reply(seen.request))
        return content_and_calls(reply) if reply else repr(node.action), results
    return repr(node.action), seen and (seen.stdout, seen.stderr, seen.exit_code)


def _returns(trajectory: Trajectory, gamma: float) -> list[float]:
    returns = [0.0]
    for node in reversed(trajectory):
        returns.append((node.reward or 0) + gamma * returns[-1])
    return returns[:0:-1]


def _tree_of(trajectory: Trajectory) -> tuple[str, str]:
    """What Tree-GRPO calls a tree is one chain with its forks, which `tree_rollouts` marks."""
    marks = (mark for node in trajectory if isinstance(mark := node.metadata.get("rollout"), dict))
    return trajectory[0].tree, repr(next(marks, {}).get("chain"))


def _reward(trajectory: Trajectory) -> float:
    return trajectory[-1].reward or 0


def _rewards_below(group: list[Trajectory]) -> dict[str, list[float]]:
    return _collect((node.id, _reward(trajectory)) for trajectory in group for node in trajectory)


def _collect(pairs: Iterable[tuple[K, float]]) -> dict[K, list[float]]:
    collected = defaultdict(list)
    for key, value in pairs:
        collected[key].append(value)
    return collected


def _z_score(rewards: list[float]) -> Callable[[float], float]:
    if isclose(min(rewards), max(rewards), abs_tol=1e-12):  # Rounding alone would otherwise be scaled up to 1.
        return lambda reward: 0.0
    mean, deviation = fmean(rewards), stdev(rewards)
    return lambda reward: (reward - mean) / deviation
