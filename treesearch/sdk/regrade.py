"""Scoring a tree's nodes anew. The scorer runs here, and the server swaps all the results in at once."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from treesearch.errors import GuestDied, InvalidRequest, NodePruned, TreesearchError
from treesearch.models.grading import NoReward
from treesearch.models.records import Ending
from treesearch.sdk.handle import given
from treesearch.sdk.node import Node
from treesearch.sdk.operations import resolve, run_blocking
from treesearch.sdk.scores import Score, Scorer, as_score, ending_of


@dataclass(frozen=True)
class Regraded:
    """What a regrade did, by the nodes' ids."""

    scored: list[str] = field(default_factory=list)
    pruned: list[str] = field(default_factory=list)
    """They have no snapshot to score, so they are left without this score."""
    faults: dict[str, TreesearchError] = field(default_factory=dict)
    """The guest died, or the grader left no score. These are left without it too."""


async def regrade(
    nodes: list[Node], scorer: Scorer, name: str, parallel: int, on_node: Callable[[Node], object] | None
) -> Regraded:
    if not (parallel > 0 and isinstance(name, str) and 0 < len(name) <= 200 and name.isprintable()):
        raise InvalidRequest("regrade takes a name of 1 to 200 printable characters, and a `parallel` above 0")
    # A search never shows its scorer the first node, so that is scored only if it has been before.
    wanted = [node for node in nodes if node.parent or node.reward is not None or name in node.scores]

    async def score_node(node: Node) -> Score | TreesearchError:
        node._regrading = True
        try:
            if node.state != "ready":
                return NodePruned()
            result = await resolve(scorer(node))
            score = as_score(result)
            node.terminal = _ending(node, score, has_opinion=isinstance(result, Score))
            return score
        except (NodePruned, GuestDied, NoReward) as error:
            return error
        finally:
            if on_node:
                on_node(node)

    transport = nodes[0]._transport
    results = dict(zip(wanted, await _map(score_node, wanted, parallel, transport.blocking), strict=True))
    scores = {node: result for node, result in results.items() if isinstance(result, Score)}
    errors = {node.id: result for node, result in results.items() if not isinstance(result, Score)}
    faults = {node: error for node, error in errors.items() if not isinstance(error, NodePruned)}
    if faults and not scores:  # The scorer is broken, and the old scores are worth more than none.
        raise next(iter(faults.values()))
    if scores:
        body = {
            node.id: {"reward": new.reward, "estimate": new.estimate, "terminal": node.terminal}
            for node, new in scores.items()
        }
        await transport.call("POST", f"/v1/trees/{nodes[0].tree}/regrade", {"name": name, "nodes": body})
    for node, new in scores.items() if name == "reward" else ():
        if details := given(scores=dict(new.scores) or None, metadata=dict(new.metadata) or None):
            await node._call("PATCH", "", details)
    return Regraded([node.id for node in scores], [node for node in errors if node not in faults], faults)


def _ending(node: Node, score: Score, has_opinion: bool) -> Ending | None:
    """How a path ended is history, unless it was the old score that ended it."""
    if node.terminal == "truncated" and not isinstance(score.terminal, str):
        return "truncated"
    outdated = node.terminal == "errored" or (has_opinion and score.reward != node.reward)
    return ending_of(node, score) or (None if outdated else node.terminal)


async def _map(work: Callable[[Node], Any], nodes: list[Node], parallel: int, blocking: bool) -> list[Any]:
    if blocking:
        with ThreadPoolExecutor(parallel) as threads:  # An error cancels those that have not begun.
            return list(threads.map(lambda node: run_blocking(work(node)), nodes))
    slots = asyncio.Semaphore(parallel)

    async def limited(node: Node) -> Any:
        async with slots:
            return await work(node)

    tasks = [asyncio.create_task(limited(node)) for node in nodes]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
