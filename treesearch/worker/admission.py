"""What the host has left, and refusing new work while it can still finish what it has."""

import os
import shutil
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

from treesearch.errors import Busy
from treesearch.settings import Settings
from treesearch.worker.error_mapping import ServerFull
from vmm.machine import MachineError
from vmm.runtime import Guest

_TRUSTED_SECONDS = 0.25


def available_memory() -> int:
    """What the host could still give without swapping."""
    return int(Path("/proc/meminfo").read_text().partition("MemAvailable:")[2].split()[0]) << 10


def gauges(data_dir: Path, vms: list[Guest]) -> dict[str, float]:
    disk, resident = shutil.disk_usage(data_dir), 0
    for vm in vms:
        with suppress(MachineError):  # It may have ended meanwhile.
            resident += vm.resident_bytes()
    return {
        "memory_bytes": resident,
        "cpus": len(os.sched_getaffinity(0)),
        "load": os.getloadavg()[0],
        "memory_total_bytes": os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
        "memory_available_bytes": available_memory(),
        "disk_total_bytes": disk.total,
        "disk_free_bytes": disk.free,
    }


class Admission:
    def __init__(self, settings: Settings, make_room: Callable[[], Awaitable[None]]) -> None:
        self._settings, self._make_room = settings, make_room
        self._trusted_until = 0.0

    async def require(self) -> None:
        if time.monotonic() < self._trusted_until:
            return
        await self._make_room()
        if (free := shutil.disk_usage(self._settings.data_dir).free >> 20) < (least := self._settings.min_disk_mib):
            raise ServerFull(f"the server's disk has {free} MiB free, under min_disk_mib ({least}); prune or make room")
        if (free := available_memory() >> 20) < (least := self._settings.min_memory_mib):
            raise Busy(
                f"the server has {free} MiB of memory left, under min_memory_mib ({least}); pause some sandboxes"
            )
        self._trusted_until = time.monotonic() + _TRUSTED_SECONDS
