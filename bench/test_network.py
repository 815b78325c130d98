"""What a network adds to a fork. Both servers run in a namespace with no way out."""

import time
from statistics import median

from tests.servers import Server
from tests.vmm.internet import HOST, WEB, reaches
from tests.vmm.test_network import ON, host, internet  # noqa: F401

ROUNDS, FORKS_IN_A_ROW, GOAL = 20, 4, 1.15
# A server refills its prewarm pool after it has replied, and that must not be charged to the other one.
SETTLE_SECONDS = 1


def cold_ms(node):
    for _ in range(20):
        began = time.perf_counter()
        [child] = node.expand([["true"]])
        took = time.perf_counter() - began
        assert child.observation.exit_code == 0
        if child.timings.start == "cold":
            return took * 1000
    raise AssertionError("no start was cold")


def test_fork_with_network(benchmark, host, tmp_path):  # noqa: F811
    with Server(tmp_path / "on") as on, Server(tmp_path / "off") as off:
        roots = {"on": on.start(**ON).tree(network=True).root, "off": off.start(network=False).tree().root}
        for name, seen in {"on": HOST, "off": "closed"}.items():
            assert roots[name].expand([reaches(WEB)])[0].observation.stdout.strip() == seen
        turns = {name: [] for name in roots}

        def one_round():
            for name in sorted(roots, reverse=len(turns["on"]) % 2):
                time.sleep(SETTLE_SECONDS)
                turns[name].append([cold_ms(roots[name]) for _ in range(FORKS_IN_A_ROW)])

        benchmark.pedantic(one_round, rounds=ROUNDS)

    every = {name: median(ms for turn in turns[name] for ms in turn) for name in turns}
    rested = {name: median(turn[0] for turn in turns[name]) for name in turns}
    figures = {f"{name}_ms": every[name] for name in turns} | {f"{name}_rested_ms": rested[name] for name in turns}
    figures |= {"ratio": every["on"] / every["off"], "rested_ratio": rested["on"] / rested["off"]}
    benchmark.extra_info.update({name: round(value, 3) for name, value in figures.items()})
    assert figures["ratio"] <= GOAL, figures
