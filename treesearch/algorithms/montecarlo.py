"""Parallel Monte Carlo tree search."""

from asyncio import CancelledError
from functools import partial
from math import inf, log, sqrt
from typing import Literal

from treesearch.algorithms.async_types import algorithm
from treesearch.algorithms.search import Outcome, Search, require_positive
from treesearch.errors import InvalidRequest
from treesearch.sdk.node import Node
from treesearch.sdk.operations import resolve


@algorithm
async def mcts(
    search: Search,
    simulations: float = inf,
    *,
    rule: Literal["uct", "puct"] = "uct",
    exploration: float = 1,
    width: float = 2,
    widening: float = 0.5,
    discount: float = 1,
    revisit: bool = False,
    loss: float = 0,
) -> Outcome:
    """Search until the start has `simulations` visits in all. Each adds a node and backs up its estimate.

    A node may have `width * visits ** widening` children. A visit in flight counts as one of value `loss`.
    Subtrees with nothing left to try are passed over, unless `revisit` counts their leaves again, as two players need.
    """
    require_positive(simulations=simulations, width=width)
    if rule not in ("uct", "puct"):
        raise InvalidRequest(f"the rule is uct or puct, not {rule!r}")
    if revisit and simulations == inf:
        raise InvalidRequest("revisits spend no budget, so give a number of simulations")
    finished: set[str] = set()
    in_flight: dict[str, list[Node]] = {}  # Paths by lease, since a slow step outlasts its `pending`.

    def upper_bound(parent: Node, siblings: int, child: Node) -> float:
        total, visits = parent.visits + parent.pending, child.visits + child.pending
        value = ((child.value or 0) * child.visits + loss * child.pending) / visits
        if rule == "uct":
            return value + exploration * sqrt(log(total + 1) / visits)
        return value + exploration * (1 / siblings if child.prior is None else child.prior) * sqrt(total) / (1 + visits)

    async def select() -> tuple[list[Node], int | None] | None:
        """The path to a node, and the action to try from it or None to count it again."""
        path, busy = [search.start], set[str]()
        pending = {node.id for taken in in_flight.copy().values() for node in taken}
        while path:
            node = path[-1]
            children = [child for child in await resolve(node.children()) if child.visits and child.id in search.nodes]
            choices = [child for child in children if child.id not in finished and child.id not in busy]
            max_children = width * max(1, node.visits + node.pending) ** widening if choices or not widening else inf
            if (index := search.claim(node, max_children)) is not None:
                return path, index
            if choices:
                path.append(max(choices, key=partial(upper_bound, node, len(children))))
            elif revisit and node != search.start and not (node.id in pending and search.is_open(node)):
                return path, None
            else:
                (busy if node.id in pending else finished).add(path.pop().id)
        return None

    async def take_lease(path: list[Node]) -> str:
        in_flight[lease := await resolve(path[-1].lease())] = path
        return lease

    async def release(lease: str) -> None:
        await resolve(in_flight.pop(lease)[-1].release(lease))

    async def simulate(node: Node, index: int | None, lease: str) -> None:
        try:
            if index is None:
                await resolve(node.backup(node.value or 0, lease=lease, discount=discount))
            else:
                await resolve(search.visit(await resolve(search.step(node, index)), discount, lease))
        finally:
            await search.jobs.uninterrupted(release(lease))

    async def grow() -> str:
        await search.recover(discount)
        while not (ended := search.ended):
            wanted = (await resolve(search.start.refresh())).visits + search.jobs.running < simulations
            if wanted and (choice := await select()):
                path, index = choice
                lease = await search.jobs.uninterrupted(take_lease(path))
                await resolve(search.jobs.start(simulate, path[-1], index, lease))
            elif not await resolve(search.jobs.wait()):
                return "exhausted" if wanted else "finished"
        return ended

    try:
        return await resolve(search.run(grow))
    except CancelledError:
        for lease in list(in_flight):  # Their simulations never began.
            await release(lease)
        raise
