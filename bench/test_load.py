"""32 clients, 5,000 expands, pruning as they go: no wrong result, and a server that stays the same size."""

import json
import os
import random
import subprocess
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import quantiles

import treesearch
from tests.witness import after, bump, started

CLIENTS, EXPANDS, WINDOWS = 32, int(os.environ.get("LOAD_EXPANDS", 5000)), 5
DEEPEST = 16
WARM_UP = 2
"""Windows. After them, no gauge may pass the most that it showed in them by more than its slack."""
SLACK = {"memory_mib": 64, "descriptors": 16, "processes": 2, "scratch_mib": 32, "database_mib": 4}


def mib(*paths):
    """A file may go while it is counted, which `du` survives."""
    return int(subprocess.run(["du", "-smc", *paths], capture_output=True).stdout.split()[-2])


def gauges(server):
    """Once the server has finished ending VMs and prewarming others."""
    process, settled = Path(f"/proc/{server.process.pid}"), None
    while settled != (settled := (server.processes().keys(), sorted(os.listdir(process / "fd")))):
        time.sleep(1)
    return {
        "memory_mib": int((process / "status").read_text().split("RssAnon:")[1].split()[0]) >> 10,
        "descriptors": len(settled[1]),
        "processes": len(settled[0]),
        "scratch_mib": mib(server.data_dir / "run", server.data_dir / "store" / "staging"),
        "database_mib": mib(*server.data_dir.glob("lineage.db*")),
        "stored_bytes": server.stored_bytes(),
    }


def test_load(benchmark, server, results):
    root = started(server.start().tree().root)
    empty, seen, waits, starts = server.stored_bytes(), [], [], []

    def trainer(turns):
        """Goes down, now and then from an earlier node, and throws each episode away."""
        with treesearch.Client(server.client.url, server.client.api_key) as client:
            top, path = client.node(root.id), []
            while turns.acquire(blocking=False):
                node, steps = (random.choice(path) if random.random() < 0.1 else path[-1]) if path else (top, ())
                steps, began = (*steps, random.randrange(1000)), time.perf_counter()
                [child] = node.expand([bump(steps[-1])], timeout=600)
                waits.append(time.perf_counter() - began)
                starts.append(child.timings.start)
                assert child.observation.stdout == after(*steps)
                path.append((child, steps))
                if len(path) == DEEPEST:
                    assert path[0][0].prune(purge=True).nodes == DEEPEST
                    path = []
            if path:
                assert path[0][0].prune(purge=True).nodes == len(path)

    def window():
        with ThreadPoolExecutor(CLIENTS) as pool:
            list(pool.map(trainer, [threading.Semaphore(EXPANDS // WINDOWS)] * CLIENTS))

    def measure():
        seen.append(gauges(server))
        print(f"after {len(waits)} expands: {seen[-1]}")

    benchmark.pedantic(window, teardown=measure, rounds=WINDOWS)
    percentiles = quantiles(waits, n=100)
    benchmark.extra_info.update(
        expands=len(waits),
        expands_a_second=round(len(waits) / benchmark.stats.stats.total, 1),
        wait_ms={"median": round(percentiles[49] * 1000), "p99": round(percentiles[98] * 1000)},
        starts=dict(Counter(starts)),
        after_each_window=seen,
    )
    results.mkdir(exist_ok=True)
    (results / "load.json").write_text(json.dumps(benchmark.extra_info, indent=2))

    assert server.client.check().problems == []
    assert [each["stored_bytes"] for each in seen] == [empty] * WINDOWS
    peaks = {name: [max(each[name] for each in part) for part in (seen[:WARM_UP], seen[WARM_UP:])] for name in SLACK}
    assert {name: (warm, later) for name, (warm, later) in peaks.items() if later > warm + SLACK[name]} == {}
