"""The processes, system calls and bytes of a cold step on Firecracker, by strace. test_firecracker.py runs this."""

import asyncio
import json
import os
import re
import subprocess
import tempfile
from collections import Counter, defaultdict
from contextlib import ExitStack, contextmanager
from pathlib import Path

from treesearch.models.actions import Run
from treesearch.settings import Settings
from treesearch.worker.host_store import HostStore
from treesearch.worker.host_vms import HostVms

ROUNDS = 3
STEPS = {"true": ["true"], "16 MiB": "yes | head -c 16M > /dev/shm/file"}

CALL = re.compile(r"^(?P<name>\w+)\(.*?(?: = (?P<result>\d+).*)?$", re.MULTILINE)
READS = re.compile(r"p?readv?(64|2)?|recv(from|msg)|process_vm_readv")
WRITES = re.compile(r"p?writev?(64|2)?|send(to|msg|file)|copy_file_range|splice")


@contextmanager
def traced(pid, party, calls):
    """Adds the calls of that process to `calls[party]`, and those of all that it starts to `calls["monitor"]`."""
    with tempfile.TemporaryDirectory() as folder:
        command = ["strace", "-ff", "--string-limit=0", f"--output={folder}/thread", f"--attach={pid}"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as strace:
            try:
                assert "attached" in (said := strace.stderr.readline()), said
                own = os.listdir(f"/proc/{pid}/task")
                yield
            finally:
                strace.terminate()
                strace.communicate()
        threads = {log.suffix[1:]: list(CALL.finditer(log.read_text())) for log in Path(folder).iterdir()}
    while own:
        made = threads.pop(own.pop(), [])
        calls[party] += made
        own += [call["result"] for call in made if "CLONE_THREAD" in call[0]]
    for made in threads.values():
        calls["monitor"] += made


def count(calls):
    """For one step, on average."""
    totals, names = Counter(calls=len(calls)), Counter(call["name"] for call in calls)
    for call in calls:
        if call["name"] in ("fork", "vfork", "clone", "clone3"):
            totals["threads" if "CLONE_THREAD" in call[0] else "processes"] += 1
        for name, kind in ("kib_read", READS), ("kib_written", WRITES):
            if call["result"] and kind.fullmatch(call["name"]):
                totals[name] += int(call["result"]) / 1024

    def each_step(counts):
        return {name: round(total / ROUNDS) for name, total in counts}

    return each_step(sorted(totals.items())) | {"commonest": each_step(names.most_common(8))}


async def count_steps(vms, parent, action):
    async def step():
        capture = await vms.step(parent, Run(run=action, timeout=600))
        assert (capture.observation.exit_code, capture.timings.start) == (0, "cold"), capture
        await vms.pool._background.drain()  # The end of its monitor is part of what a step costs.

    await step()  # The first also writes the parent's memory into an image.
    pids = {"disk server": vms.pool.host.disks._process.popen.pid, "server": os.getpid()}
    calls = defaultdict(list)
    with ExitStack() as tracing:
        for party, pid in pids.items():
            tracing.enter_context(traced(pid, party, calls))
        for _ in range(ROUNDS):
            await step()
    return {party: count(made) for party, made in calls.items()}


async def main(folder):
    """With nothing started ahead and nothing kept, each step starts and ends exactly one monitor."""
    settings = Settings(data_dir=folder, monitor="firecracker", hot_memory_mib=0, spare_monitors=0, max_images=1)
    vms, figures = HostVms(settings, HostStore(settings)), {}
    try:
        await vms.start()
        parent = (await vms.base()).manifest
        for name, action in STEPS.items():
            figures[name] = await count_steps(vms, parent, action)
            print(name, figures[name], flush=True)
    finally:
        await vms.stop()
    print("figures", json.dumps(figures))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(main(Path(scratch)))
