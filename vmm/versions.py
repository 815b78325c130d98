"""Version numbers, and what is known of Firecracker's releases. docs/monitors.md lists those."""

import re
from contextlib import suppress
from mmap import PROT_READ, mmap
from pathlib import Path

Version = tuple[int, ...]

OLDEST = (1, 12)
FIRST_WITH_SAFE_BALLOON = (1, 16, 2)
"""Before it, a restored guest can use its balloon to read and write the monitor's memory: CVE-2026-122192."""
FIRST_WITH_THREE_REGIONS = (1, 13)
MAX_MEMORY_MIB = 255 << 10
"""From that release on, more would be a third mapping, and a first boot's three could not be told apart."""
FIRST_FOR_NEW_KERNELS, NEW_KERNEL = (1, 14), (6, 17)
"""Earlier releases corrupt what such a guest kernel sends over vsock."""
LAST_TO_SAVE_STATE_FIRST = (1, 16, 1)
"""The source of every release up to it finishes a snapshot's state before it opens the file for the memory."""
HANGING = (1, 16, 0), (1, 16, 1)
"""After a pause with no snapshot, their vsock waits for ever for the guest to acknowledge a reset."""


def numbers(version: str) -> Version:
    """The first three, whatever follows: a kernel's may be 6.8.0-45-generic."""
    return tuple(map(int, re.findall(r"[0-9]{1,9}", version)[:3]))


def of_kernel(elf: Path) -> Version:
    """From its banner. Empty for a file that has none, which the monitor is left to judge. Blocks."""
    with suppress(OSError, ValueError), elf.open("rb") as file, mmap(file.fileno(), 0, prot=PROT_READ) as data:
        if banner := re.search(rb"Linux version ([0-9]+\.[0-9]+)", data):
            return numbers(banner[1].decode())
    return ()


def defect(version: str) -> str | None:
    """Why no guest is booted on that release, and what to use instead."""
    if numbers(version) in HANGING:
        return f"Firecracker {version} never reaches a guest again after a pause: use 1.16.2 or later"
    if numbers(version) < OLDEST:
        return f"Firecracker {version} is too old: use {'.'.join(map(str, OLDEST))} or later"
    return None
