"""What a guest must not share with its siblings, and must not reach."""

import os
import re
import time
from contextlib import suppress
from pathlib import Path

from treesearch import Client
from treesearch.benchmark.timing import process_tree
from treesearch.doctor.findings import CheckFailed, Inconclusive, require
from treesearch.doctor.guests import add, counter_node, output, require_sum, run, run_in_fork, steps

_RANDOM = "od -An -N16 -tx8 /dev/urandom"
_FROM_DISK = "sync; echo 3 > /proc/sys/vm/drop_caches; cat /mark"
_BALLOON, _HOTPLUG_MEMORY = "0x0005", "0x0018"
_SETTLING_SECONDS = 5
_EVIDENCE = {
    "seccomp": "a seccomp filter",
    "user": "another user",
    "network": "its own network namespace",
    "cpu": "a cpu cgroup",
    "memory": "a memory cgroup",
    "pids": "a pids cgroup",
}


def memory(client: Client) -> str:
    parent = counter_node(client)
    one, two = parent.branch(2)
    with one, two:
        run(one, f"echo one > /dev/shm/mark; {add(1)}")
        require(not run(two, "ls /dev/shm"), "a file in one sibling's memory appeared in the other's")
        require_sum(run(two, add(2)), [2], "in a sibling")
    require_sum(run_in_fork(parent, add(3)), [3], "in a later fork of their parent")
    return "what one sibling wrote to memory reached neither the other nor their parent"


def disk(client: Client) -> str:
    [parent] = steps(client.tree().root, "echo parent > /mark; sync")
    one, two = parent.branch(2)
    with one, two:
        # In place, so that it is the very block that the others read.
        require(run(one, f"echo first. 1<> /mark; {_FROM_DISK}") == "first.", "a guest's disk lost its write")
        require(run(two, _FROM_DISK) == "parent", "one sibling's disk write reached the other")
    require(run_in_fork(parent, _FROM_DISK) == "parent", "a child's disk write reached its parent")
    return "what one sibling wrote to disk reached neither the other nor their parent"


def randomness(client: Client) -> str:
    [parent] = steps(client.tree().root, _RANDOM)  # It leaves a freshly seeded generator for all to inherit.
    drawn = [output(child.observation) for child in steps(parent, *[_RANDOM] * 3)]
    require(len(set(drawn)) == len(drawn), "siblings read the same bytes from /dev/urandom")
    return "three siblings read different bytes from /dev/urandom"


def network(client: Client) -> str:
    """Every guest has a NIC, so this looks at both of its ends. It sends nothing."""
    with client.tree().root.branch()[0] as box:
        received = dict(re.findall(r"(\S+): *(\d+)", run(box, "cat /proc/net/dev")))
        require(received.keys() <= {"lo", "eth0"}, f"the guest has the interfaces {', '.join(received)}")
        require(not int(received.get("eth0", 0)), f"the guest has received {received.get('eth0')} bytes")
        for process in _monitors(client):
            with suppress(FileNotFoundError, ProcessLookupError):
                if {"-netdev", "--api-sock"} & _arguments(process):  # It has a tap.
                    routes = (process / "net/route").read_text().splitlines()[1:]
                    require(not routes, "a guest's NIC is joined to a network that has routes")
    return "a guest that asked for no network has a NIC that leads nowhere, and has received nothing"


def balloon(client: Client, safe: bool) -> str:
    devices = run_in_fork(client.tree().root, "cat /sys/bus/virtio/devices/*/device").split()
    if not {_BALLOON, _HOTPLUG_MEMORY} & {*devices}:
        return f"none of the guest's {len(devices)} virtio devices is a balloon"
    require(safe, "the guest has a balloon, which is not safe on this monitor (CVE-2026-122192)")
    return "the guest has a balloon, which is safe on this release"


def confinement(client: Client, missing: set[str]) -> str:
    """Holds the running monitors, as the kernel describes them, to the protections that are reported as present."""
    promised = [name for name in _EVIDENCE if name not in missing]
    with client.tree().root.branch()[0] as box:
        run(box, "true")
        deadline = time.monotonic() + _SETTLING_SECONDS
        while lacking := _lacking(client, promised):  # One that is just starting has yet to confine itself.
            if time.monotonic() > deadline:
                raise CheckFailed(f"a running monitor lacks {', '.join(sorted(lacking))}")
            time.sleep(0.1)
    return f"every monitor runs with {', '.join(_EVIDENCE[name] for name in promised)}"


def _lacking(client: Client, promised: list[str]) -> set[str]:
    lacking = set[str]()
    for process in _monitors(client):
        with suppress(FileNotFoundError, ProcessLookupError):  # It has ended.
            lacking |= set(promised) - _protections(process)
    return {_EVIDENCE[name] for name in lacking}


def _protections(process: Path) -> set[str]:
    threads = [status.read_text() for status in process.glob("task/*/status")]
    present = {
        "seccomp": any("Seccomp:\t2" in status for status in threads),
        "user": f"Uid:\t{os.getuid()}\t" not in (process / "status").read_text(),
        # Unlike the link to a namespace, this may be read whoever owns the process.
        "network": (process / "net/dev").stat().st_ino != Path("/proc/self/net/dev").stat().st_ino,
    }
    for line in (process / "cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if "/treesearch-" in path:
            present |= dict.fromkeys((controllers or "cpu,memory,pids").split(","), True)
    return {name for name, has in present.items() if has}


def _monitors(client: Client) -> list[Path]:
    processes = [Path(f"/proc/{pid}") for pid in process_tree(client.server()["pid"])]
    if not (found := [each for each in processes if {"-machine", "--api-sock"} & _arguments(each)]):
        raise Inconclusive("this host's /proc does not show the server's monitors")
    return found


def _arguments(process: Path) -> set[str]:
    with suppress(OSError):
        return set((process / "cmdline").read_text(errors="replace").split("\0"))
    return set()
