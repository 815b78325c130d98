"""32 clients, 10,000 expands, pruning as they go: no wrong result, and a server that stays the same size."""

import os
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from statistics import quantiles

import treesearch
from bench.gauges import WINDOWS, at_rest, disk_mib, memory_mib, progress, risen, run_windows
from tests.witness import after, bump, started

CLIENTS, EXPANDS = 32, int(os.environ.get("LOAD_EXPANDS", 10_000))
DEEPEST = 16
SLACK = {
    "memory_mib": 16,
    "peak_memory_mib": 64,
    "disk_server_mib": 8,
    "descriptors": 16,
    "processes": 2,
    "scratch_mib": 32,
    "database_mib": 4,
}


def test_load(benchmark, server, results):
    root = started(server.start().tree().root)
    empty, waits, starts = server.stored_bytes(), [], Counter()
    [disk_server] = [pid for pid, command in server.processes().items() if "-m storage.disk" in command]

    def trainer(turns):
        """Goes down, now and then from an earlier node, and throws each episode away."""
        with treesearch.Client(server.client.url, server.client.api_key) as client:
            top, path = client.node(root.id), []
            while turns.acquire(blocking=False):
                node, steps = (random.choice(path) if random.random() < 0.1 else path[-1]) if path else (top, ())
                steps, began = (*steps, random.randrange(1000)), time.perf_counter()
                to_disk = "; sync" * (len(path) == DEEPEST // 2)  # Or the disk server would have nothing to do.
                [child] = node.expand([bump(steps[-1]) + to_disk], timeout=600)
                waits.append(time.perf_counter() - began)
                starts[child.timings.start] += 1
                progress(len(waits), EXPANDS)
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
        percentiles = quantiles(waits, n=100)
        wait_ms = {"median": round(percentiles[49] * 1000), "p99": round(percentiles[98] * 1000)}
        benchmark.extra_info.update(wait_ms=wait_ms, starts=dict(starts))
        return len(waits)

    def gauges():
        return at_rest(server) | {
            "disk_server_mib": memory_mib(disk_server),
            "scratch_mib": disk_mib(server.data_dir / "run", server.data_dir / "store" / "staging"),
            "stored_bytes": server.stored_bytes(),
        }

    seen = run_windows(benchmark, results / "load.json", window, gauges)
    assert server.client.check().problems == []
    assert [each["stored_bytes"] for each in seen] == [empty] * WINDOWS
    assert risen(seen, SLACK) == {}
