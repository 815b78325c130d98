"""Firecracker's mappings, in layouts that no test can make it produce. This process stands in for it."""

import json
import mmap
import os
from pathlib import Path

import pytest

from vmm import x86
from vmm.machine import PAGE, LaunchConfig, MachineConfig
from vmm.memory import pagemap
from vmm.monitors.firecracker.first_boot import anonymous_regions
from vmm.monitors.firecracker.machine import FirecrackerMachine

NO_RESERVE = 0x4000
LOW = 3072 << 20


class ThisProcess(FirecrackerMachine):
    pid = property(lambda _: os.getpid())


def machine_of(memory_mib):
    return ThisProcess(LaunchConfig(MachineConfig(memory_mib=memory_mib), Path(), Path(), Path()), (1, 17, 0))


# Not 4096, since pyarrow reserves a mapping of 1 GiB in this process, which would pass for the upper region.
@pytest.mark.parametrize("memory_mib", [4000, 6144], ids=["unequal", "equal"])
@pytest.mark.parametrize("gap", [0, PAGE], ids=["touching", "apart"])
@pytest.mark.parametrize("low_first", [True, False])
def test_both_regions_are_found_however_they_lie(memory_mib, gap, low_first):
    high = (memory_mib << 20) - LOW
    first = LOW if low_first else high
    starts = PAGE, PAGE + first + gap
    low_at, high_at = starts if low_first else reversed(starts)
    arguments = x86.kernel_arguments("firecracker", "kvm")

    with mmap.mmap(-1, LOW + high + gap + 2 * PAGE, mmap.MAP_PRIVATE | NO_RESERVE) as memory:
        for start, length in ((0, PAGE), (PAGE + first, gap), (len(memory) - PAGE, PAGE)):
            memory.madvise(mmap.MADV_DONTFORK, start, length)  # Which makes it a mapping of its own.
        memory.seek(low_at + x86.FIRECRACKER_COMMAND_LINE_AT)
        memory.write(arguments.encode())
        lower, upper = anonymous_regions(os.getpid(), memory_mib << 20, (1, 17, 0), arguments)
    assert (upper.address - lower.address, lower.size, upper.size) == (high_at - low_at, LOW, high)


async def test_a_balloon_stops_well_before_the_limit_on_mappings_and_can_still_be_emptied(tmp_path, monkeypatch):
    limit = 2 * (Path("/proc/self/maps").read_text().count("\n") + 1000)
    (tmp_path / "limit").write_text(f"{limit}\n")
    monkeypatch.setattr(pagemap, "_MAX_MAPPINGS", tmp_path / "limit")
    machine, targets, taken = machine_of(512), [], []

    async def request(route, amount_mib=None):
        """Each look finds another MiB taken, of pages that lie apart."""
        if amount_mib is not None:
            return targets.append(amount_mib)
        for _ in range(256 if targets[-1] else 0):
            taken.append(2 * PAGE * len(taken))
            memory.madvise(mmap.MADV_DONTFORK, taken[-1], PAGE)
        return json.dumps({"actual_mib": len(taken) // 256 if targets[-1] else 0})

    machine._request = request
    with mmap.mmap(-1, 64 << 20, mmap.MAP_PRIVATE) as memory:
        for mib in (20, 0, 20):
            await machine._move_balloon(mib)
        assert targets == [20, 0] and 0 < len(taken) <= 3 * 256
