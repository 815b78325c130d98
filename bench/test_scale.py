"""A tree of 100,000 nodes beside one of 100. Only the rows of the many are made up: every measured call is real."""

import asyncio
import random
from contextlib import closing
from statistics import median

import pytest

from tests.servers import Server
from treesearch.benchmark.timing import Scenario, timed
from treesearch.lineage import Lineage
from treesearch.lineage.nodes import NewNode


async def fill(path, tree, root, count):
    """Each node's parent is any earlier one, so that depth grows with size as it does in a search."""
    lineage, rng = Lineage(path), random.Random(0)
    with closing(lineage):
        new, nodes = NewNode(lineage.nodes.manifest(root), action={"run": "true"}), [root]
        async with lineage.writing():
            while len(nodes) < count:
                nodes.append(lineage.nodes.add(tree, lineage.nodes.header(rng.choice(nodes)), new))
    return nodes


@pytest.fixture(scope="module")
def trees(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("small")) as small, Server(tmp_path_factory.mktemp("large")) as large:
        filled = {}
        for count, server in {100: small, 100_000: large}.items():
            tree = server.start().tree()
            server.stop()
            nodes = asyncio.run(fill(server.data_dir / "lineage.db", tree.id, tree.root.id, count))
            filled[count] = server.start(), nodes
        yield filled


def read(node):
    with timed(sample := {}, "ms"):
        node.refresh()
    return sample


def backup(node):
    with timed(sample := {}, "ms"):
        node.backup(1)
    return sample


def expand(node):
    """All but the guest's running time, which would hide the rest."""
    with timed(sample := {}, "ms"):
        [child] = node.expand(["true"])
    return {"ms": sample["ms"] - child.timings.run_ms}


@pytest.mark.parametrize(("call", "rounds"), [(read, 500), (backup, 500), (expand, 20)])
def test_cost_does_not_follow_size(benchmark, trees, call, rounds):
    def contender(client, nodes):
        return lambda: call(client.node(random.choice(nodes)))

    scenario, taken = Scenario({count: contender(*tree) for count, tree in trees.items()}, rounds, settle_seconds=0), []
    benchmark.pedantic(lambda: taken.append(scenario.round()), rounds=rounds)
    benchmark.extra_info.update({f"ms at {count}": median(each[count]["ms"] for each in taken) for count in trees})
    assert benchmark.extra_info["ms at 100000"] <= 2 * benchmark.extra_info["ms at 100"]
