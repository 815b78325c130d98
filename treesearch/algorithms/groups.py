"""Groups of episodes, as GRPO and its kin train on: independent ones, or ones that fork from each other."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any, Literal

from treesearch.algorithms.async_types import algorithm
from treesearch.algorithms.search import Outcome, Search, require_positive
from treesearch.errors import InvalidRequest
from treesearch.models.tokens import tokens_of
from treesearch.sdk.node import Node
from treesearch.sdk.operations import resolve
from treesearch.sdk.scores import own_ending

ForkPoint = Literal["random", "entropy"] | Callable[[list[Node], int], Node]
"""A function gets a chain, from the start to its leaf, and the number of the fork in that chain."""


@dataclass(frozen=True)
class TreeOutcome(Outcome):
    """An outcome, with what its finished episodes cost. Tokens are those that the policy sampled."""

    steps: int
    tokens: int
    saved_steps: int
    """How many more the same episodes would have taken if they had shared nothing."""
    saved_tokens: int


@algorithm
async def rollouts(search: Search, group: int = 8, *, length: int = 16) -> Outcome:
    """Play `group` episodes from the search's start, and back up the last estimate of each: the outcome's `leaves`.

    Episode `i` begins with action `i`. One that is cut at `length` steps, or at the depth budget, is `truncated`.
    """
    require_positive(group=group, length=length)

    async def play_all() -> str:
        for episode in range(group):
            await resolve(search.jobs.start(_play, search, search.start, episode, length))
        return "finished"

    return await resolve(search.run(play_all))


@algorithm
async def tree_rollouts(
    search: Search,
    *,
    chains: int = 4,
    forks: int = 4,
    length: int = 16,
    at: ForkPoint = "random",
    score_steps: bool = True,
) -> TreeOutcome:
    """Play `chains` episodes from the start, then `forks` more from their inner nodes, dealt to the chains in turn.

    No episode has more than `length` steps. Unless `score_steps`, the scorer sees only the last node of each.
    """
    require_rollout_options(chains, forks, length, at)
    choose = _FORK_POINTS[at] if isinstance(at, str) else at
    finished: SimpleQueue[tuple[int, list[Node]]] = SimpleQueue()
    begun: dict[str, Node] = {}

    async def play(node: Node, index: int, mark: dict[str, int]) -> None:
        path = await _play(search, node, index, length, score_steps, {"rollout": mark})
        if path[1:] and "fork" not in mark:
            finished.put((mark["chain"], path))

    async def begin(mark: dict[str, int], chain: list[Node]) -> None:
        """The episode with that mark goes on from where an earlier call left it, or else begins."""
        if first := begun.get(repr(sorted(mark.items()))):
            parent, number = str(first.key).split("/")
            await resolve(search.jobs.start(play, search.nodes.get(parent, search.start), int(number), mark))
            return
        node = await _fork_point(choose, chain, mark["fork"]) if chain else search.start
        if (index := search.claim(node, first=1 if chain else 0)) is not None:
            await resolve(search.jobs.start(play, node, index, mark))

    async def play_all() -> str:
        for node in search.nodes.values():
            if isinstance(mark := node.metadata.get("rollout"), dict):
                begun.setdefault(repr(sorted(mark.items())), node)
        for chain in range(chains):
            await begin({"chain": chain}, [])
        while not finished.empty() or await resolve(search.jobs.wait()):
            if not finished.empty():
                chain, path = finished.get()
                for fork in range(len(range(chain, forks, chains))):
                    await begin({"chain": chain, "fork": fork}, path)
        return "finished"

    return _with_savings(await resolve(search.run(play_all)), search)


def require_rollout_options(chains: int, forks: int, length: int, at: ForkPoint) -> None:
    require_positive(chains=chains, length=length)
    if forks < 0:
        raise InvalidRequest(f"forks must be 0 or more, not {forks}")
    if not (callable(at) or at in tuple(_FORK_POINTS)):
        raise InvalidRequest(f"`at` is 'random', 'entropy' or a function, not {at!r}")


async def _play(
    search: Search, node: Node, index: int, length: int, score_steps: bool = True, mark: dict[str, Any] | None = None
) -> list[Node]:
    """One episode, which begins with that action from that node, and whose first step gets the `mark`."""
    path, last_depth = [node], search.start.depth + length
    while node.depth < last_depth and (child := await search.child(node, index, mark)):
        path.append(node := await search.score(child) if score_steps else child)
        index, mark = 0, None
        if own_ending(node):
            break
    if path[1:]:
        if not (await search.score(node)).terminal:
            cut = node.depth == last_depth or not search.is_open(node)
            await resolve(node.update(terminal="truncated" if cut else "terminated"))
        await resolve(search.visit(node))
    return path


async def _fork_point(choose: Callable[[list[Node], int], Node], chain: list[Node], fork: int) -> Node:
    if (chosen := await resolve(choose(list(chain), fork))) not in chain[:-1]:
        raise InvalidRequest(f"`at` must return one of the chain's nodes before its leaf, not {chosen!r}")
    return chain[chain.index(chosen)]


def _inner_steps(chain: list[Node]) -> range:
    """The positions of the steps that a fork may sample again. The first only if there is no other."""
    return range(min(2, len(chain) - 1), len(chain))


def _at_random(chain: list[Node], fork: int) -> Node:
    """A call that is repeated draws the same node, and so finds a step that the last left under way."""
    return chain[random.Random(f"{chain[-1].id}/{fork}").choice(_inner_steps(chain)) - 1]


def _at_entropy(chain: list[Node], fork: int) -> Node:
    """Before the least certain step, then before the next, and round again."""
    entropies = {at: _entropy(chain[at]) for at in _inner_steps(chain)}
    ranked = sorted(entropies, key=lambda at: -entropies[at])
    return chain[ranked[fork % len(ranked)] - 1]


def _entropy(node: Node) -> float:
    if isinstance(entropy := node.metadata.get("entropy"), int | float):
        return entropy
    if not (tokens := tokens_of(node)) or tokens.logprobs is None:
        raise InvalidRequest(f"node {node.id} has no `entropy` or `logprobs`; use `TokenPolicy`, or another `at`")
    return tokens.entropy or 0


_FORK_POINTS = {"random": _at_random, "entropy": _at_entropy}


def _with_savings(outcome: Outcome, search: Search) -> TreeOutcome:
    sampled: dict[str, int] = {}
    unshared: list[int] = []
    for leaf in outcome.leaves:
        node: Node | None = leaf
        while node:
            if node.id not in sampled:
                sampled[node.id] = len(tokens.completion_ids) if (tokens := tokens_of(node)) else 0
            unshared.append(sampled[node.id])
            node = search.nodes.get(str(node.parent))
    steps, total = len(sampled), sum(sampled.values())
    saved_steps, saved_tokens = len(unshared) - steps, sum(unshared) - total
    return TreeOutcome(**vars(outcome), steps=steps, tokens=total, saved_steps=saved_steps, saved_tokens=saved_tokens)
