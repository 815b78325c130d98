"""32 clients, 5,000 expands, pruning as they go: no wrong result, and a server that stays the same size."""

import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import treesearch
from tests.witness import after, bump, started

CLIENTS, EXPANDS, WINDOWS = 32, int(os.environ.get("LOAD_EXPANDS", 5000)), 5
DEEPEST = 16


def gauges(server):
    process = Path(f"/proc/{server.process.pid}")
    return {
        "memory_mib": int((process / "status").read_text().split("RssAnon:")[1].split()[0]) >> 10,
        "descriptors": len(list((process / "fd").iterdir())),
        "disk_mib": sum(path.lstat().st_blocks for path in server.data_dir.rglob("*") if path.exists()) >> 11,
    }


def test_load(benchmark, server):
    root, seen = started(server.start().tree().root), []

    def trainer(turns):
        """Goes down, now and then from an earlier node, and throws each episode away."""
        with treesearch.Client(server.client.url, server.client.api_key) as client:
            top, path = client.node(root.id), []
            while turns.acquire(blocking=False):
                node, steps = (random.choice(path) if random.random() < 0.1 else path[-1]) if path else (top, ())
                steps = (*steps, random.randrange(1000))
                [child] = node.expand([bump(steps[-1])], timeout=600)
                assert child.observation.stdout == after(*steps)
                path.append((child, steps))
                if len(path) == DEEPEST:
                    assert path[0][0].prune(purge=True).nodes == DEEPEST
                    path = []
            if path:
                path[0][0].prune(purge=True)

    def window():
        with ThreadPoolExecutor(CLIENTS) as pool:
            list(pool.map(trainer, [threading.Semaphore(EXPANDS // WINDOWS)] * CLIENTS))
        seen.append(gauges(server))

    benchmark.pedantic(window, rounds=WINDOWS)
    benchmark.extra_info.update(expands_a_second=EXPANDS / benchmark.stats.stats.total, after_each_window=seen)
    assert server.client.check().problems == []
    for name, last in seen[-1].items():
        assert last <= 1.25 * max(each[name] for each in seen[:2]), seen
