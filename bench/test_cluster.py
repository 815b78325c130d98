"""What a cluster adds to a step, and how many steps one API server can record. Everything shares one machine."""

import asyncio
import os
import sys
import time
from pathlib import Path
from statistics import median

import pytest

import treesearch
from tests import witness
from tests.cluster.harness import ClusterHarness
from tests.servers import Server

ROUNDS, GOAL = 30, 1.25
# Prewarming and uploads follow a reply, and that work must not be charged to the next contender.
SETTLE_SECONDS = 1
SECONDS, IN_FLIGHT, STEPS_PER_SECOND = 15, 512, 1000


@pytest.fixture(scope="module")
def harness():
    with ClusterHarness() as harness:
        harness.add("a")
        harness.add("b")
        yield harness


def step_ms(node, start, **options):
    for _ in range(5):
        began = time.perf_counter()
        [child] = node.expand([{"run": witness.LOOK, **options}])
        took = time.perf_counter() - began
        assert child.observation.stdout == witness.after()
        if child.timings.start == start:
            return took * 1000, child
    raise AssertionError(f"no start was {start}")


def test_a_remote_step(benchmark, harness):
    with Server(harness.folder / "local") as local:
        client = harness.start()
        harness.only("a")
        here, remote = witness.started(local.start().tree().root), witness.started(client.tree().root)
        contenders = {"local": (here, {}), "opted_out": (remote, {"wait_for_upload": False}), "uploaded": (remote, {})}
        samples = {f"{name}_{start}": [] for start in ("cold", "hot") for name in contenders}
        uploaded = harness.host("a").status.uploaded_bytes

        def one_round():
            for name, (node, options) in contenders.items():
                for start in ("cold", "hot"):
                    time.sleep(SETTLE_SECONDS)
                    took, node = step_ms(node, start, **options)
                    samples[f"{name}_{start}"].append(took)

        benchmark.pedantic(one_round, rounds=ROUNDS)
    figures = {f"{name}_ms": median(each) for name, each in samples.items()}
    figures |= {f"{name}_ratio": figures[f"{name}_cold_ms"] / figures["local_cold_ms"] for name in [*contenders][1:]}
    figures["uploaded_kib"] = (harness.host("a").status.uploaded_bytes - uploaded) / (4 * ROUNDS + 1) / 1024

    moves = []
    for _ in range(ROUNDS // 3):
        harness.only("a")
        [remote] = remote.expand([witness.LOOK])
        harness.only("b")
        fetched = harness.host("b").status.fetched_bytes
        time.sleep(SETTLE_SECONDS)
        took, remote = step_ms(remote, "cold")
        moves.append((took, (harness.host("b").status.fetched_bytes - fetched) / 1024))
    figures["moved_ms"], figures["moved_kib"] = map(median, zip(*moves, strict=True))
    harness.only("a", "b")
    harness.server.stop()
    benchmark.extra_info.update({name: round(value, 2) for name, value in figures.items()})
    assert figures["uploaded_ratio"] <= GOAL, figures


def cpu_seconds(pid):
    return sum(map(int, Path(f"/proc/{pid}/stat").read_text().split()[13:15])) / os.sysconf("SC_CLK_TCK")


async def flood(tree, clients, width):
    until = time.monotonic() + SECONDS

    async def descend(client):
        async with client:
            node = await client.node(tree.root.id)
            while time.monotonic() < until:
                node, *_ = await node.expand(["true"] * width)
                assert node.uploaded

    await asyncio.gather(*map(descend, clients))


def test_one_api_server_with_stub_workers(benchmark, harness):
    # Another setting, so that the real Workers are replaced.
    client = harness.start(prefix=[sys.executable, Path(__file__).with_name("stub_worker.py")], max_vms=IN_FLIGHT)
    harness.only("a", "b")

    def measure():
        for width, callers in ((16, IN_FLIGHT // 16), (1, 64)):
            tree, clients = client.tree(), [treesearch.AsyncClient(client.url, client.api_key) for _ in range(callers)]
            began, cpu = time.monotonic(), cpu_seconds(harness.server.process.pid)
            asyncio.run(flood(tree, clients, width))
            nodes = tree.refresh().spent.nodes
            benchmark.extra_info[f"per_second_by_{width}"] = round(nodes / (time.monotonic() - began))
            benchmark.extra_info[f"cpu_ms_by_{width}"] = round(
                (cpu_seconds(harness.server.process.pid) - cpu) / nodes * 1000, 2
            )

    benchmark.pedantic(measure, rounds=1)
    assert benchmark.extra_info["per_second_by_16"] >= STEPS_PER_SECOND, benchmark.extra_info
