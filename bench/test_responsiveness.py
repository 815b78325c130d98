"""The longest wait for `/health` while a server works on a tree of 100,000 nodes, whose rows are made up."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx

from bench.test_scale import fill
from tests.servers import Server

NODES = 100_000


def longest_wait(client, work):
    """In milliseconds."""
    done = threading.Event()

    def ask():
        longest = 0
        with httpx.Client(timeout=None) as web:
            while not done.wait(0.02):
                longest = max(longest, web.get(f"{client.url}/health").elapsed.total_seconds())
        return round(longest * 1000)

    with ThreadPoolExecutor(1) as pool:
        asking, began = pool.submit(ask), time.monotonic()
        try:
            work()
        finally:
            done.set()
        return {"longest ms": asking.result(), "of s": round(time.monotonic() - began, 1)}


def test_health_answers_throughout(benchmark, tmp_path):
    shared = {"repository": tmp_path / "shared"}
    with Server(tmp_path / "one") as one, Server(tmp_path / "two") as two:
        tree = one.start().tree("large")
        one.stop()
        nodes = asyncio.run(fill(one.data_dir / "lineage.db", tree.id, tree.root.id, NODES))
        second, first = two.start(**shared), one.start(**shared)
        work = {
            "upload": (first, lambda: first.node(nodes[-1]).wait_uploaded()),
            "fetch": (second, lambda: second.tree("large")),
            "check": (first, first.check),
            "gc": (first, first.gc),
            "prune": (first, lambda: first.node(nodes[0]).prune(purge=True)),
            "delete": (second, lambda: second.get_tree(tree.id).delete()),
        }
        waits = benchmark.pedantic(lambda: {name: longest_wait(*each) for name, each in work.items()})
        benchmark.extra_info.update(waits)
