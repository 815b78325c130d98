"""Which guests zero their memory as they free it, so that a page that was used and freed is not stored."""

from vmm.confinement.cgroups import memory_limit

LARGEST_MIB = 4096


def zeroes_freed_pages(monitor: str, memory_mib: int) -> bool:
    """Such a kernel also zeroes all its memory at boot, so for that long the host must have all of it to give.

    On Firecracker it would defeat the balloon: deflating frees pages, and zeroing them takes them from the host again.
    """
    host_mib = memory_limit() >> 20
    return monitor == "qemu" and memory_mib <= min(LARGEST_MIB, host_mib // 2)
