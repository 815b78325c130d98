"""What a server holds, window after window of a long run, and whether that is level."""

import json
import os
import subprocess
import time
from pathlib import Path

from treesearch.server_process import TRIM_SECONDS

WINDOWS = 5
WARM_UP = 2
"""Windows. After them, no gauge may pass the most that it showed in them by more than its slack."""


def memory_mib(pid, field="RssAnon"):
    return round(int(Path(f"/proc/{pid}/status").read_text().split(f"{field}:")[1].split()[0]) / 1024, 1)


def disk_mib(*paths):
    """A file may go while it is counted, which `du` survives."""
    return int(subprocess.run(["du", "-smc", *paths], capture_output=True).stdout.split()[-2])


def at_rest(server):
    """Once the server has finished ending VMs and prewarming others, and has given back the memory that it freed."""
    pid, settled = server.process.pid, None
    while settled != (settled := (server.processes().keys(), len(os.listdir(f"/proc/{pid}/fd")))):
        time.sleep(1)
    time.sleep(TRIM_SECONDS)
    seen = {
        "memory_mib": memory_mib(pid),
        "peak_memory_mib": memory_mib(pid, "VmHWM"),
        "descriptors": settled[1],
        "processes": len(settled[0]),
        "database_mib": disk_mib(*server.data_dir.glob("lineage.db*")),
    }
    Path(f"/proc/{pid}/clear_refs").write_text("5")  # Each window has a peak of its own.
    return seen


def run_windows(benchmark, file, window, gauges):
    """`window` returns the steps made so far. Returns the gauges after each, which are also printed and filed."""
    seen, steps, began = [], [], time.monotonic()

    def measure():
        seen.append(gauges())
        print(f"\n{time.monotonic() - began:.0f} s, {steps[-1]} steps: {seen[-1]}", flush=True)

    benchmark.pedantic(lambda: steps.append(window()), teardown=measure, rounds=WINDOWS)
    benchmark.extra_info.update(steps=steps[-1], steps_a_second=round(steps[-1] / benchmark.stats.stats.total, 1))
    benchmark.extra_info.update({name: [each[name] for each in seen] for name in seen[0]})
    file.parent.mkdir(exist_ok=True)
    file.write_text(json.dumps(benchmark.extra_info, indent=2))
    return seen


def progress(done, total):
    if done % max(1, total // 100) == 0:
        print(f"{done * 100 // total}%", end=" ", flush=True)


def risen(seen, slack):
    """The gauges that are not level, each with its peak in the warm-up and its peak afterwards."""
    peaks = {name: [max(each[name] for each in part) for part in (seen[:WARM_UP], seen[WARM_UP:])] for name in slack}
    return {name: (warm, later) for name, (warm, later) in peaks.items() if later > warm + slack[name]}
