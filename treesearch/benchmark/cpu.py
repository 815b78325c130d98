"""The CPU time of many processes, some of which end with nobody to wait for them, as gVisor's stubs do."""

import os
import struct
import time
from pathlib import Path

from storage import linux

_PERF_EVENT_OPEN, _CLOSE_ON_EXEC = 298, 8
_SOFTWARE, _TASK_CLOCK = 1, 1
_INHERIT, _EXCLUDE_KERNEL = 1 << 1, 1 << 5
"""An ordinary user must ask for the second, but this clock counts time in the kernel all the same."""
_WINDOW, _IDLE_SHARE, _MAX_WINDOWS = 0.1, 0.25, 50


class CpuClock:
    """Counts this thread, and every thread and process that descends from it from now on.

    Where the kernel refuses that, it counts the whole host, and `refused` says why.
    """

    def __init__(self) -> None:
        self.refused: OSError | None = None
        settings = struct.pack("=IIQ24xQ16x", _SOFTWARE, 64, _TASK_CLOCK, _INHERIT | _EXCLUDE_KERNEL)
        try:
            self._counter = linux.call("syscall", _PERF_EVENT_OPEN, settings, 0, -1, -1, _CLOSE_ON_EXEC)
        except OSError as error:
            self.refused = error

    def ms(self) -> float:
        if not self.refused:
            return int.from_bytes(os.read(self._counter, 8), "little") / 1e6
        user, nice, system, _, _, irq, softirq = map(int, Path("/proc/stat").read_text().split()[1:8])
        return (user + nice + system + irq + softirq) * 1000 / os.sysconf("SC_CLK_TCK")

    def wait_until_idle(self) -> float:
        """Returns the share of a core that is still used then, as by sandboxes that were started ahead.

        It gives up after some seconds, since a host that is counted whole may never be idle.
        """
        for _ in range(_MAX_WINDOWS):
            before, began = self.ms(), time.perf_counter()
            time.sleep(_WINDOW)
            if (share := (self.ms() - before) / 1000 / (time.perf_counter() - began)) <= _IDLE_SHARE:
                break
        return min(share, _IDLE_SHARE)

    def close(self) -> None:
        if not self.refused:
            os.close(self._counter)
