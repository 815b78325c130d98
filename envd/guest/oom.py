"""What Linux does when memory runs out, for gVisor, which never does."""

import os
import signal
from contextlib import suppress

from envd.guest import namespaces
from envd.guest.operations import operation


@operation("limit_memory")
def limit_memory(most: int) -> int:
    """If all processes have over `most` bytes together, kill the largest. Returns what they had."""
    processes = namespaces.processes()
    with open("/proc/meminfo", "rb") as lines:
        memory = {name: int(kib) << 10 for name, kib, *_ in map(bytes.split, lines)}
    used = memory[b"AnonPages:"] - memory[b"Shmem:"]  # gVisor counts files in both.
    if used > most and processes:
        with suppress(ProcessLookupError):
            os.kill(max(processes, key=_resident_pages), signal.SIGKILL)
    return used


def _resident_pages(pid: int) -> int:
    with suppress(OSError), open(f"/proc/{pid}/statm", "rb") as sizes:
        return int(sizes.read().split()[1])
    return 0
