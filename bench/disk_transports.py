"""FUSE against ublk under Firecracker, by turns. test_firecracker.py runs this where both work."""

import json
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import median

import treesearch
from storage.disk.client import DiskServer
from storage.store import Store

TRANSPORTS = "fuse", "ublk"
OPENINGS, MIN_ROUNDS, MAX_ROUNDS, SECONDS = 20, 2, 30, 150
FILES = (
    "mkdir {0} && head -c 4M /dev/zero | tr '\\0' x > {0}/large && head -c 1M {0}/large | split -b 16K - {0}/ && sync"
)
STEPS = {
    "cold step": ["true"],
    # By now the monitors that were started ahead are used up or being replaced, so opening a disk counts.
    "next cold step": ["true"],
    "step that reads": "cat /stored/* > /dev/null",
    "step that writes": FILES.format("/written"),
}

samples = defaultdict(lambda: defaultdict(list))


def timed(what, transport, work, *arguments, **options):
    began = time.perf_counter()
    result = work(*arguments, **options)
    samples[what][transport].append((time.perf_counter() - began) * 1000)
    return result


def wait_until_idle():
    """A server refills its prewarm pool after it has replied, and that must not be charged to the other one."""

    def busy_ticks():
        user, nice, system = map(int, Path("/proc/stat").read_text().split()[1:4])
        return user + nice + system

    for _ in range(10):
        before = busy_ticks()
        time.sleep(0.3)
        if busy_ticks() - before < 10:
            return


def open_and_close(folder):
    with closing(DiskServer(Store(folder / "store"), folder / "disks")) as disks:
        disks.open(8 << 30, folder / "upper", "fuse").close()  # This waits for the process and its mount.
        for _ in range(OPENINGS):
            for transport in TRANSPORTS:
                disk = timed("open a disk", transport, disks.open, 8 << 30, folder / "upper", transport)
                timed("close a disk", transport, disk.close)


def take_steps(folder):
    with ExitStack() as servers:
        parents = {}
        for transport in TRANSPORTS:
            settings = {"monitor": "firecracker", "disk_transport": transport, "hot_memory_mib": 0}
            root = servers.enter_context(treesearch.local(folder / transport, **settings)).tree().root
            prepare = FILES.format("/stored") + " && echo 3 > /proc/sys/vm/drop_caches"
            [parents[transport]] = root.expand([prepare], timeout=600)
            parents[transport].expand([["true"]])  # The first fork also writes the node's memory into an image.
        end = time.monotonic() + SECONDS
        for done in range(MAX_ROUNDS):
            if done >= MIN_ROUNDS and time.monotonic() > end:
                break
            print(f"round {done + 1}", flush=True)
            for transport in sorted(TRANSPORTS, reverse=done % 2):
                wait_until_idle()
                for what, action in STEPS.items():
                    [child] = timed(what, transport, parents[transport].expand, [action], timeout=600)
                    assert (child.observation.exit_code, child.timings.start) == (0, "cold"), child


def figures(times):
    fuse, ublk = (median(times[transport]) for transport in TRANSPORTS)
    count = len(times["fuse"])
    return {"fuse_ms": round(fuse, 1), "ublk_ms": round(ublk, 1), "ratio": round(ublk / fuse, 2), "samples": count}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        open_and_close(Path(scratch))
        take_steps(Path(scratch))
    print("figures", json.dumps({what: figures(times) for what, times in samples.items()}))
