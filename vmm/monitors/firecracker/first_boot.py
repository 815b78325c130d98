"""Where Firecracker has the memory of a guest that it booted. No file backs it, so its mappings have no name."""

import numpy as np

from vmm import versions, x86
from vmm.machine import PAGE, MachineError
from vmm.memory.pagemap import GuestMemory, Region, private_mappings

OLDEST_KERNEL_TO_ZERO = (5, 13)
"""An older one frees the page with its command line, and would zero that too."""


def anonymous_regions(pid: int, size: int, release: versions.Version, kernel_arguments: str) -> list[Region]:
    """Know the memory by its size, and its start by the command line left there. Blocks."""
    low = min(size, x86.firecracker_low_memory(release))
    high = size - low
    mappings = private_mappings(pid, None)

    def sized(wanted: int) -> list[int]:
        return [mapping.address for mapping in mappings if mapping.size == wanted]

    # Two regions are two mappings, or one if they happen to touch, in either order.
    layouts = [(start, start + low) for start in sized(size)] + [(start + high, start) for start in sized(size)]
    for start in sized(low):
        if len(others := [other for other in sized(high) if other != start]) == 1:
            layouts.append((start, others[0]))
    for low_start, high_start in layouts:
        regions = [Region(low_start, low, 0), Region(high_start, high, low)][: 2 if high else 1]
        page = GuestMemory(pid, regions, size).read_pages(np.array([x86.FIRECRACKER_COMMAND_LINE_AT // PAGE]))
        if page.tobytes().startswith(kernel_arguments.encode()):
            return regions
    raise MachineError("none of its mappings looks like a guest")
