"""How many steps one API server can record, and what it costs callers to share a client. The Workers are stubs."""

import asyncio
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from operator import ge
from pathlib import Path
from statistics import median

import pytest

import treesearch
from tests.cluster.harness import ClusterHarness
from tests.servers import Server

STUBS = {"prefix": [sys.executable, Path(__file__).with_name("stub_worker.py")], "max_vms": 512}
SECONDS = 4
LOADS = (16, 32, 1000), (1, 64, 400)
"""The actions in a call, the callers, and the goal in children a second."""
KNOWN_MISSES = {"cluster": (750, 200)}
"""For each load, the lowest rate that is not a regression."""
CALLERS, CALLS, ROUNDS, SHARING_GOAL = 64, 8, 5, 1.2


@pytest.fixture(scope="module")
def one_server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("rate") / "server") as server:
        server.start(**STUBS)
        yield server


@pytest.fixture
def cluster():
    with ClusterHarness() as harness:
        harness.add("a")
        harness.add("b")
        harness.start(**STUBS)
        harness.only("a", "b")
        yield harness.server


def cpu_seconds(pid):
    return time.clock_gettime((~pid << 3) | 2)  # What clock_getcpuclockid(3) gives.


def flood(server, width, callers, seconds=SECONDS):
    """Children a second, and the milliseconds of the server's CPU for each. Every caller goes down a path."""
    tree, in_cluster = server.client.tree(), len(server.client.hosts()) > 1

    async def descend(node, until):
        while time.monotonic() < until:
            node, *_ = await node.expand(["true"] * width)
            assert node.uploaded == in_cluster

    async def measure():
        async with treesearch.AsyncClient(server.client.url, server.client.api_key) as client:
            roots = await asyncio.gather(*(client.node(tree.root.id) for _ in range(callers)))
            began, cpu = time.monotonic(), cpu_seconds(server.process.pid)
            await asyncio.gather(*(descend(root, began + seconds) for root in roots))
            return time.monotonic() - began, cpu_seconds(server.process.pid) - cpu

    took, cpu = asyncio.run(measure())
    nodes = tree.refresh().spent.nodes
    return round(nodes / took), round(cpu / nodes * 1000, 2)


@pytest.mark.parametrize("kind", ["one_server", "cluster"])
def test_expands_a_second(benchmark, request, kind):
    server, figures = request.getfixturevalue(kind), benchmark.extra_info

    def measure():
        for width, callers, _ in LOADS:
            figures[f"per_second_by_{width}"], figures[f"cpu_ms_by_{width}"] = flood(server, width, callers)

    benchmark.pedantic(measure, rounds=1)
    rates, goals = [figures[f"per_second_by_{width}"] for width, _, _ in LOADS], [goal for _, _, goal in LOADS]
    assert all(map(ge, rates, KNOWN_MISSES.get(kind, goals))), figures
    if not all(map(ge, rates, goals)):
        pytest.xfail(f"{rates} a second, where the goals are {goals}")


def in_tasks(clients, node):
    async def call(client):
        parent = await client.node(node)
        for _ in range(CALLS):
            await parent.expand(["true"])

    return asyncio.gather(*map(call, clients))


def in_threads(clients, node):
    def call(client):
        parent = client.node(node)
        for _ in range(CALLS):
            parent.expand(["true"])

    with ThreadPoolExecutor(CALLERS) as threads:
        list(threads.map(call, clients))


@pytest.mark.parametrize("kind", [treesearch.AsyncClient, treesearch.Client])
def test_callers_that_share_a_client(benchmark, one_server, kind):
    client, samples = one_server.client, {"shared": [], "apart": []}
    shared, *apart = (kind(client.url, client.api_key) for _ in range(1 + CALLERS))
    root = client.tree().root.id

    async def measure():
        for _ in range(1 + ROUNDS):
            for name, clients in (("shared", [shared] * CALLERS), ("apart", apart)):
                began, cpu = time.monotonic(), time.process_time()
                in_threads(clients, root) if kind is treesearch.Client else await in_tasks(clients, root)
                samples[name].append((time.monotonic() - began, time.process_time() - cpu))
        for each in (shared, *apart):
            each.close() if kind is treesearch.Client else await each.close()

    benchmark.pedantic(lambda: asyncio.run(measure()), rounds=1)
    for at, name in enumerate(("ratio", "cpu_ratio")):  # The first round makes the connections.
        one, many = (median(sample[at] for sample in each[1:]) for each in samples.values())
        benchmark.extra_info[name] = round(one / many, 2)
    assert benchmark.extra_info["ratio"] <= SHARING_GOAL, benchmark.extra_info
