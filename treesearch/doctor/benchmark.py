"""A short measure of one step. `treesearch bench` is the long one."""

import time
from statistics import median

from treesearch import Client, Node
from treesearch.display import size
from treesearch.doctor.findings import Inconclusive
from treesearch.doctor.guests import add, counter_node, output, require_sum, steps

_ROUNDS = 9


def step(client: Client, start: str) -> str:
    """Times whole `expand` calls: down one path for "hot", and from one node again and again for "cold"."""
    node, added = counter_node(client), [1]
    timed: list[tuple[float, Node]] = []
    for _ in range(_ROUNDS + 1):
        began = time.perf_counter()
        [child] = steps(node, add(1))
        timed.append(((time.perf_counter() - began) * 1000, child))
        require_sum(output(child.observation), added, "in a timed step")
        if start == "hot":
            node, added = child, [*added, 1]
    if not (timed := [(took, child) for took, child in timed[1:] if child.timings.start == start]):
        raise Inconclusive(f"none of {_ROUNDS} steps had a {start} start")
    phases = ", ".join(
        f"{phase} {median(getattr(child.timings, f'{phase}_ms') for _, child in timed):.1f}"
        for phase in ("restore", "run", "capture")
    )
    whole, stored = median(took for took, _ in timed), median(child.size.stored for _, child in timed)
    return f"{whole:.1f} ms ({phases}) and {size(stored)} stored a step, medians of {len(timed)}"
