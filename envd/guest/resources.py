"""What the guest uses of its memory, disk and CPU, and giving memory back."""

import os
import time
from contextlib import suppress

from envd.guest import kernel, loop
from envd.guest.operations import Fields, Waiting, operation
from envd.protocol import VERSION

_PARAMETERS = "/sys/module/damon_reclaim/parameters"
_WRITEBACK = "/proc/sys/vm/dirty_writeback_centisecs"


@operation("health")
def health() -> Fields:
    with open("/proc/meminfo", "rb") as lines:
        memory = {name: int(kib) << 10 for name, kib, *_ in map(bytes.split, lines)}
    disk = os.statvfs("/")
    disk_total = disk.f_blocks * disk.f_frsize  # gVisor's files are in memory, and it claims no end to them.
    return {
        "version": VERSION,
        "uptime": time.monotonic(),
        "memory_total": memory[b"MemTotal:"],
        "memory_used": memory[b"MemTotal:"] - memory[b"MemAvailable:"],
        "memory_cached": memory[b"Cached:"],
        "disk_total": min(disk_total, memory[b"MemTotal:"]) if kernel.GVISOR else disk_total,
        "disk_used": (disk.f_blocks - disk.f_bfree) * disk.f_frsize,
        "cpu_seconds": (_ticks_of_processes() if kernel.GVISOR else _ticks()) / os.sysconf("SC_CLK_TCK"),
    }


def _ticks() -> int:
    with open("/proc/stat", "rb") as lines:
        user, nice, system, _idle, _waiting, interrupts, soft_interrupts = map(int, lines.readline().split()[1:8])
    return user + nice + system + interrupts + soft_interrupts


def _ticks_of_processes() -> int:
    """gVisor keeps no total. Each process counts its own time, and that of the children that it has reaped."""
    ticks = 0
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError), open(f"/proc/{pid}/stat", "rb") as status:
            ticks += sum(map(int, status.read().rpartition(b")")[2].split()[11:15]))
    return ticks


@operation("drop_cold_cache")
def drop_cold_cache(cold_after: float) -> Waiting[None]:
    """Have the kernel's DAMON drop file cache that nothing has read for a while, so that a balloon can take the pages.

    This lasts as long as the call waits. It therefore stops in a restored copy, whose snapshots it would only enlarge.
    """
    microseconds = int(cold_after * 1e6)
    parameters = {
        "min_age": microseconds,
        "aggr_interval": microseconds // 10,
        "sample_interval": microseconds // 200,
        "skip_anon": "Y",
        # By default it works only while memory is short, at 128 MiB a second, and on one side of the gap below 4 GiB.
        "wmarks_high": 1000,
        "wmarks_mid": 1000,
        "wmarks_low": 0,
        "quota_ms": 0,
        "quota_sz": 0,
        "monitor_region_start": 0,
        "monitor_region_end": _end_of_memory(),
        "enabled": "Y",
    }
    for name, value in parameters.items():
        _write(f"{_PARAMETERS}/{name}", value)
    with open(_WRITEBACK) as setting:
        writeback = int(setting.read())
    _write(_WRITEBACK, writeback or 500)  # Only clean pages can be dropped.
    try:
        yield loop.Waiter()
    finally:
        with suppress(OSError):  # The guest's root may have unmounted either.
            _write(f"{_PARAMETERS}/enabled", "N")
            _write(_WRITEBACK, writeback)


def _end_of_memory() -> int:
    with open("/proc/iomem") as ranges:
        return max(int(line.split()[0].partition("-")[2], 16) + 1 for line in ranges if line.endswith("System RAM\n"))


def _write(path: str, value: object) -> None:
    with open(path, "w") as setting:
        setting.write(str(value))
