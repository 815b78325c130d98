"""Holding a guest's processes to its memory. gVisor has no limit of its own, and a cgroup's would end the guest."""

import asyncio
from contextlib import suppress

from envd.client import EnvdClient
from envd.protocol import Disconnected, Refused
from vmm.gvisor.container import Container

_TICK_SECONDS = 0.1


async def limit_memory(container: Container, envd: EnvdClient, most: int) -> None:
    """Until cancelled. Only the guest can tell its processes from its files, but it is asked only when need be."""
    files = 0
    while True:
        await asyncio.sleep(_TICK_SECONDS)
        files = min(files, total := container.memory_bytes())
        if total - files > most:
            with suppress(Disconnected, Refused):
                processes = await envd.call("limit_memory", most=most)
                files = max(0, total - processes) if isinstance(processes, int) else 0
