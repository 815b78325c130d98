"""Which guests zero their memory as they free it, so that a page that was used and freed is not stored."""

from vmm.confinement.cgroups import memory_limit

LARGEST_MIB = 4096


def zeroes_freed_pages(memory_mib: int) -> bool:
    """Such a kernel also zeroes all its memory at boot, so for that long the host must have all of it to give.

    Firecracker declines for a guest with a balloon.
    """
    return memory_mib << 20 <= min(LARGEST_MIB << 20, memory_limit() // 2)
