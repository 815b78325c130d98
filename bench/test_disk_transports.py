"""Whether ublk is as fast as FUSE: on this host if it runs Firecracker on ublk, otherwise in the emulated host."""

import asyncio
import json
import os
import sys

from tests import nested
from tests.vmm.test_nested import CHECKOUT, compile_bytecode
from treesearch.settings import Settings
from treesearch.worker.hosting import preview_choice
from vmm.guest import base_disk, cache_dir
from vmm.machine import MachineError


def test_disk_transports(benchmark):
    cache, command = cache_dir(), [sys.executable, "-m", "bench.disk_transports"]
    base_disk(cache, print)
    env = {"PATH": os.environ["PATH"], "PYTHONPATH": str(CHECKOUT), "TREESEARCH_CACHE_DIR": str(cache)}
    try:
        binary = asyncio.run(preview_choice(Settings(disk_transport="ublk"), print)).monitor.binary
        host, lines = "this", nested.run(command, env | {"TREESEARCH_FIRECRACKER": str(binary)}, CHECKOUT)
    except MachineError:
        compile_bytecode()
        env["TREESEARCH_FIRECRACKER"] = str(nested.firecracker_for_tests(cache))
        host, lines = "emulated", nested.run_nested(command, env, CHECKOUT, cache)

    printed = benchmark.pedantic(lambda: [print(line, flush=True) or line for line in lines])
    medians = [line.removeprefix("medians ") for line in printed if line.startswith("medians ")]
    assert medians, "\n".join(printed[-40:])
    benchmark.extra_info.update(json.loads(medians[0]), host=host)
