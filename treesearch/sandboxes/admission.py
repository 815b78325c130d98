"""Which sandboxes may hold a VM, and which gives its VM up when there is no room."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager

from storage.concurrency import uncancellable
from treesearch.errors import Busy
from treesearch.sandboxes.state import Sandbox, SandboxVm
from treesearch.worker.protocol import VmManager


class VmSlots:
    """Other work frees its VMs by itself, so the Worker queues it. Sandboxes do not, so one too many is refused."""

    def __init__(self, vms: VmManager, evict: Callable[[Sandbox], Awaitable[None]]) -> None:
        self._vms, self._evict = vms, evict
        self.holders: set[Sandbox] = set()
        """Those that have a VM, or are opening one."""
        self._lock = asyncio.Lock()
        """Held during an eviction. Otherwise whoever needs room meanwhile would find none idle, and be refused."""

    @asynccontextmanager
    async def admitting(self, sandbox: Sandbox) -> AsyncIterator[None]:
        """A slot for a block that gives the sandbox a VM. One that replaces its VM keeps the slot that it has."""
        if sandbox not in self.holders:
            async with self._lock:
                while len(self.holders) >= (most := self._vms.max_vms):
                    if not await self._evict_one(self.holders):
                        raise Busy(f"sandboxes would hold more than {most} VMs; pause or delete some, or raise max_vms")
                self.holders.add(sandbox)
        try:
            yield
        finally:
            self.release(sandbox)

    def release(self, sandbox: Sandbox) -> None:
        """Take its slot back, unless it has a VM."""
        if not sandbox.vm:
            self.holders.discard(sandbox)

    def vms(self) -> list[SandboxVm]:
        return [sandbox.vm for sandbox in self.holders if sandbox.vm]

    async def relieve(self) -> None:
        """Evict one sandbox from a host that is short of VMs or of memory, if there is such a host."""
        if crowded := set(await self._vms.crowded([vm.id for vm in self.vms() if vm.idle])):
            async with self._lock:
                await self._evict_one(each for each in self.holders if each.vm and each.vm.id in crowded)

    async def _evict_one(self, among: Iterable[Sandbox]) -> bool:
        """The one that has been idle longest. A locked one is passed over: its holder may be waiting for room too."""
        last_used = {each: each.vm.used for each in among if each.vm and each.vm.idle and not each.lock.locked()}
        if last_used:
            (sandbox := min(last_used, key=last_used.__getitem__)).lock.acquire_nowait()
            try:
                await uncancellable(self._evict(sandbox))
            finally:
                sandbox.lock.release()
        return bool(last_used)
