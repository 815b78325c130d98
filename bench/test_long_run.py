"""100,000 steps with stub Workers, which answer at once: a leak of a hundred bytes a step would show."""

import asyncio
import os
import sys
from pathlib import Path

import treesearch
from bench.gauges import WINDOWS, at_rest, memory_mib, progress, risen, run_windows
from tests.cluster.harness import ClusterHarness

STEPS = int(os.environ.get("STUB_STEPS", 100_000))
CLIENTS, WIDTH, EXPANDS = 16, 5, 50
"""An episode is a tree of `EXPANDS` expands, each of `WIDTH` actions."""
STUB = [sys.executable, Path(__file__).with_name("stub_worker.py")]
SLACK = {"memory_mib": 5, "descriptors": 16, "database_mib": 4}


async def episode(client):
    """Keys, leases, backups, events and a prune, since each keeps something for a node or a tree."""
    tree = await client.tree()
    node = tree.root
    for turn in range(EXPANDS):
        lease = await node.lease() if turn % 10 == 0 else None
        children = await node.expand([{"run": "true", "key": f"{turn} {at}"} for at in range(WIDTH)])
        if lease:
            await children[0].backup(1, lease=lease)
            await children[1].prune()
        node = children[0]
    assert await tree.events()
    assert (await tree.refresh()).spent.nodes == EXPANDS * WIDTH
    await tree.delete()


def run(benchmark, file, server, gauges):
    done = 0

    async def trainer(episodes):
        nonlocal done
        async with treesearch.AsyncClient(server.client.url, server.client.api_key) as client:
            for _ in episodes:
                await episode(client)
                progress(done := done + EXPANDS * WIDTH, STEPS)

    async def window():
        episodes = iter(range(STEPS // WINDOWS // (EXPANDS * WIDTH)))
        await asyncio.gather(*(trainer(episodes) for _ in range(CLIENTS)))
        return done

    return run_windows(benchmark, file, lambda: asyncio.run(window()), gauges)


def test_one_host(benchmark, server, results):
    server.start(prefix=STUB)
    assert risen(run(benchmark, results / "stub.json", server, lambda: at_rest(server)), SLACK) == {}


def test_a_cluster(benchmark, results):
    with ClusterHarness() as harness:
        harness.add("a")
        harness.start(prefix=STUB, max_vms=CLIENTS * WIDTH)
        actor = harness.await_state("a", "ready").status.pid

        def gauges():
            return at_rest(harness.server) | {"actor_mib": memory_mib(actor)}

        seen = run(benchmark, results / "stub-cluster.json", harness.server, gauges)
    assert risen(seen, SLACK | {"actor_mib": 5}) == {}
