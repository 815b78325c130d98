"""Best-first search."""

from heapq import heappop, heappush
from queue import SimpleQueue

from treesearch.algorithms.async_types import algorithm
from treesearch.algorithms.search import Outcome, Search, require_positive
from treesearch.sdk.node import Node
from treesearch.sdk.operations import resolve


@algorithm
async def best_first(search: Search, *, branching: int = 4) -> Outcome:
    """Always step from the node with the highest estimate, among those with fewer than `branching` children."""
    require_positive(branching=branching)
    arrivals: SimpleQueue[Node] = SimpleQueue()
    frontier: list[tuple[float, float, str, Node]] = []

    async def attempt(parent: Node, index: int) -> None:
        if child := await resolve(search.step(parent, index)):
            await resolve(search.visit(child))
            arrivals.put(child)

    async def grow() -> str:
        await search.recover()
        for node in (search.start, *(node for node in search.nodes.values() if node.visits)):
            arrivals.put(node)
        while True:
            while not arrivals.empty():
                node = arrivals.get()
                heappush(frontier, (-(node.estimate or 0), node.created, node.id, node))
            if not frontier:
                if not await resolve(search.jobs.wait()):
                    return "exhausted"
            elif (index := search.claim(parent := frontier[0][-1], branching)) is None:
                heappop(frontier)
            else:
                await resolve(search.jobs.start(attempt, parent, index))

    return await resolve(search.run(grow))
