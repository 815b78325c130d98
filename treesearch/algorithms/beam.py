"""Beam search that frees the losers' snapshots as it goes."""

from itertools import product

from treesearch.algorithms.async_types import algorithm
from treesearch.algorithms.search import Outcome, Search, require_positive
from treesearch.sdk.node import Node
from treesearch.sdk.operations import resolve


@algorithm
async def beam(search: Search, width: int = 4, *, branching: int = 4, prune: bool = True) -> Outcome:
    """Try `branching` actions from each node of the beam, keep the `width` best children, and go on from those.

    A reopened search walks its levels again, which makes no call for the steps that it finds done.
    """
    require_positive(width=width, branching=branching)

    async def grow(level: list[Node]) -> list[Node]:
        children: dict[int, Node] = {}

        async def attempt(position: int, parent: Node, index: int) -> None:
            if child := await resolve(search.step(parent, index)):
                await resolve(search.visit(child))
                children[position] = child

        for position, (parent, index) in enumerate(product(level, range(branching))):
            await resolve(search.jobs.start(attempt, position, parent, index))
        await resolve(search.jobs.join())
        return [children[position] for position in sorted(children)]  # So that ties fall the same way in every run.

    async def descend() -> str:
        await search.recover()
        level = [search.start]
        while level:
            children = [child for child in await grow(level) if child.state == "ready"]
            alive = [child for child in children if not (child.terminal or child.link)]
            level = sorted(alive, key=lambda child: -(child.estimate or 0))[:width]
            kept = {*level, *(await resolve(search.best.path()) if search.best else [])}
            for child in children:
                if prune and child not in kept:
                    await resolve(child.prune())
                    await resolve(child.refresh())
        return "exhausted"

    return await resolve(search.run(descend))
