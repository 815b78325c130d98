"""What a cluster adds to a step. Everything shares one machine."""

import time
from statistics import median

import pytest

from tests import witness
from tests.cluster.harness import ClusterHarness
from tests.servers import Server

ROUNDS, GOAL = 30, 1.25
# Prewarming and uploads follow a reply, and that work must not be charged to the next contender.
SETTLE_SECONDS = 1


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
