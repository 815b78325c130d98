"""Getting memory back from a running guest: DAMON frees its cold file cache, and the balloon takes what is free."""

from contextlib import suppress

from envd.client import EnvdClient
from envd.protocol import Disconnected, Refused
from storage.concurrency import BackgroundTasks, in_thread
from vmm.machine import PAGE, Machine

COLD_AFTER = 60.0
"""Seconds of the guest's running time without a read."""
_WORTH_MIB = 32
"""Inflating writes to the guest's record of every free page, so it costs about 2% of the guest's free memory."""
_HEADROOM_MIB = 32


class Reclaimer:
    def __init__(self, machine: Machine, envd: EnvdClient, memory_mib: int) -> None:
        self._machine, self._envd, self._memory_mib = machine, envd, memory_mib
        self._background = BackgroundTasks()
        self._damon_started = False
        self._baseline: int | None = None
        """The guest's free and private MiB together, when last no page was both."""

    async def reclaim(self) -> None:
        """Call it now and then. It leaves a guest alone that has too little to give."""
        if (private := await self._private_mib()) < _WORTH_MIB:
            return
        if not self._damon_started:
            self._damon_started = True
            self._background.start(self._drop_cold_cache())
        free = await self._free_mib()
        if free > _HEADROOM_MIB and (self._baseline is None or private + free - self._baseline >= _WORTH_MIB):
            await self._machine.reclaim(free - _HEADROOM_MIB)
            self._baseline = await self._private_mib() + free

    async def close(self) -> None:
        await self._background.drain(cancel=True)

    async def _drop_cold_cache(self) -> None:
        """Ends with the guest. An older envd, or a kernel without DAMON, gives back only what is free."""
        with suppress(Refused, Disconnected):
            await self._envd.call("drop_cold_cache", None, cold_after=COLD_AFTER)

    async def _private_mib(self) -> int:
        return len(await in_thread(self._machine.written_pages)) * PAGE >> 20

    async def _free_mib(self) -> int:
        match await self._envd.call("health"):
            case {"memory_total": int(total), "memory_used": int(used), "memory_cached": int(cached)}:
                return min((total - used - cached) >> 20, self._memory_mib)
        return 0
