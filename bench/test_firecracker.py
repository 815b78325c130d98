"""Scripts that need Firecracker: on this host if it runs them, otherwise in the emulated host."""

import asyncio
import json
import os
import shutil
import sys
from contextlib import suppress

import pytest

from tests import nested
from tests.vmm.test_nested import CHECKOUT, compile_bytecode
from treesearch.settings import Settings
from treesearch.worker.bootstrap import preview_choice
from vmm.bootimage import base_disk, cache_dir
from vmm.machine import MachineError


def figures(benchmark, script, *arguments, **needs):
    cache, command = cache_dir(), [sys.executable, "-m", f"bench.{script}", *arguments]
    base_disk(cache, print)
    env = {"PATH": os.environ["PATH"], "PYTHONPATH": str(CHECKOUT), "TREESEARCH_CACHE_DIR": str(cache)}
    binary = None
    with suppress(MachineError):
        binary = getattr(asyncio.run(preview_choice(Settings(**needs), print)).monitor, "binary", None)
    if binary:
        host, lines = "this", nested.run(command, env | {"TREESEARCH_FIRECRACKER": str(binary)}, CHECKOUT)
    else:
        compile_bytecode()
        env["TREESEARCH_FIRECRACKER"] = str(nested.firecracker_for_tests(cache))
        host, lines = "emulated", nested.run_nested(command, env, CHECKOUT, cache)

    printed = benchmark.pedantic(lambda: [print(line, flush=True) or line for line in lines])
    found = [line.removeprefix("figures ") for line in printed if line.startswith("figures ")]
    assert found, "\n".join(printed[-40:])
    benchmark.extra_info.update(json.loads(found[0]), host=host)
    return benchmark.extra_info


def test_disk_transports(benchmark):
    figures(benchmark, "disk_transports", disk_transport="ublk")


def test_vsock_waits(benchmark):
    assert figures(benchmark, "vsock_waits", os.environ.get("BENCH_STEPS", "500"))["waits"] == []


def test_reclaim(benchmark):
    resident = figures(benchmark, "reclaim")["mib_each_minute"]
    assert resident[-1] < resident[0] / 2


@pytest.mark.skipif(not shutil.which("strace"), reason="install strace")
def test_step_counts(benchmark):
    counts = figures(benchmark, "step_counts")
    assert counts["16 MiB"]["server"]["kib_read"] > 16 << 10
    # It writes no diff, so what a step changes costs the monitor nothing.
    assert counts["16 MiB"]["monitor"]["kib_written"] < counts["true"]["monitor"]["kib_written"] + 1024
