"""Finding a first boot's nameless memory. This process stands in for a Firecracker, of releases that cannot be had."""

import mmap
import os

import pytest

from vmm import x86
from vmm.firecracker import FirecrackerMachine
from vmm.machine import PAGE, Rig, Shape

NO_RESERVE = 0x4000
LOW = 3072 << 20


@pytest.mark.parametrize("memory_mib", [4096, 6144], ids=["unequal", "equal"])
@pytest.mark.parametrize("gap", [0, PAGE], ids=["touching", "apart"])
@pytest.mark.parametrize("low_first", [True, False])
def test_both_regions_are_found_however_they_lie(tmp_path, monkeypatch, memory_mib, gap, low_first):
    high = (memory_mib << 20) - LOW
    first = LOW if low_first else high
    starts = PAGE, PAGE + first + gap
    low_at, high_at = starts if low_first else reversed(starts)
    monkeypatch.setattr(FirecrackerMachine, "pid", os.getpid())
    machine = FirecrackerMachine(Rig(Shape(memory_mib=memory_mib), tmp_path, tmp_path, tmp_path), (1, 17, 0))

    with mmap.mmap(-1, LOW + high + gap + 2 * PAGE, mmap.MAP_PRIVATE | NO_RESERVE) as memory:
        for start, length in ((0, PAGE), (PAGE + first, gap), (len(memory) - PAGE, PAGE)):
            memory.madvise(mmap.MADV_DONTFORK, start, length)  # Which makes it a mapping of its own.
        memory.seek(low_at + x86.FIRECRACKER_COMMAND_LINE_AT)
        memory.write(x86.kernel_arguments("firecracker", "kvm").encode())
        lower, upper = machine._anonymous_regions()
    assert (upper.address - lower.address, lower.size, upper.size) == (high_at - low_at, LOW, high)
