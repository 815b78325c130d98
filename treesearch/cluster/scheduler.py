"""Which host a fork goes to."""

import asyncio
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from typing import TypeVar

from treesearch.cluster.handle import WorkerHandle
from treesearch.cluster.membership import RESOURCE, Membership
from treesearch.errors import Busy, HostLost, Incompatible, NoSpace, TreesearchError
from vmm.compatibility import incompatibility
from vmm.manifest import Manifest

T = TypeVar("T")

_MAX_SNAPSHOTS, _MAX_HOLDERS = 200_000, 8
_MAX_DEATHS = 3
"""Work that takes this many hosts down with it may well be the cause."""
_MAKER, _HOLDER, _OTHER = 0, 0.75, 1
"""How much more load on another host is worth it, to find the parent hot, or at least cached."""


class Scheduler:
    def __init__(self, members: Membership, wait_seconds: float) -> None:
        self._members, self._wait_seconds = members, wait_seconds
        self._holders: OrderedDict[str, list[str]] = OrderedDict()
        """By device state, the hosts that have used a snapshot, its maker first. Only ever a hint."""

    def note(self, state: str, host: WorkerHandle) -> None:
        holders = self._holders.setdefault(state, [])
        self._holders.move_to_end(state)
        if host.id not in holders:
            holders[1:] = holders[1:][2 - _MAX_HOLDERS :]
            holders.append(host.id)
        if len(self._holders) > _MAX_SNAPSHOTS:
            self._holders.popitem(last=False)

    def forget(self, states: set[str]) -> None:
        for state in states:
            self._holders.pop(state, None)

    def can_restore(self, manifest: Manifest) -> bool:
        """On some host, now or once it is ready."""
        ready = self._members.ready()
        fits = any(not _incompatibility(host, manifest) for host in ready)
        return fits or not ready or self._members.one_may_come(manifest.compatibility)

    async def run(
        self,
        manifest: Manifest | None,
        work: Callable[[WorkerHandle], Awaitable[T]],
        preferred: Callable[[WorkerHandle], bool] = lambda host: True,
        runtime: str | None = None,
    ) -> T:
        """Do `work` on a host that can restore the manifest, and again on another if that one dies or has no room.

        Work that boots a guest names its `runtime`, and moves on from each host that turns out to lack it.
        """
        refusals: dict[WorkerHandle, TreesearchError] = {}
        deaths = 0
        while True:
            host = await self._choose(manifest, preferred, refusals)
            try:
                with host.at_work():
                    if manifest:
                        await self._tell_peers(host, manifest.state)
                    return await work(host)
            except HostLost:
                if (deaths := deaths + 1) == _MAX_DEATHS:
                    raise
            except NoSpace as error:
                refusals[host] = error
            except Incompatible as error:
                # It is sure to run only what it boots with. Another host may have the release or runtime that it lacks.
                own = host.info.compatibilities[0]
                if manifest.compatibility.series == own.series if manifest else runtime in (None, own.runtime):
                    raise
                refusals[host] = error
            except Busy as error:
                if host.full:  # It has had its wait in that host's queue, and no other had room.
                    raise
                refusals[host] = error

    async def _choose(
        self,
        manifest: Manifest | None,
        preferred: Callable[[WorkerHandle], bool],
        refusals: dict[WorkerHandle, TreesearchError],
    ) -> WorkerHandle:
        deadline = asyncio.get_running_loop().time() + self._wait_seconds
        while True:
            ready = self._members.ready()
            if able := [host for host in ready if host not in refusals and not _incompatibility(host, manifest)]:
                holders = self._holders.get(manifest.state) or _hot_on(able, manifest.state) if manifest else []
                return min([*filter(preferred, able)] or able, key=lambda host: _cost(host, holders))
            if refusals:
                raise next(iter(refusals.values()))
            if ready and manifest and not self._members.one_may_come(manifest.compatibility):
                raise Incompatible(f"no host can restore the snapshot: {_incompatibility(ready[0], manifest)}")
            try:
                async with asyncio.timeout_at(deadline):
                    await self._members.change()
            except TimeoutError:
                cure = f"see `treesearch hosts`, and give a Ray node the resource {RESOURCE!r}"
                raise Busy(f"no host was ready for {self._wait_seconds:g} s; {cure}") from None

    async def _tell_peers(self, host: WorkerHandle, state: str) -> None:
        """Tell a host that lacks a snapshot whom to ask for it."""
        if host.id not in (holders := self._holders.get(state, [])):
            attached = [each.id for each in self._members.attached() if each is not host]
            await host.set_peers([each for each in holders if each in attached] or attached)
        self.note(state, host)


def _incompatibility(host: WorkerHandle, manifest: Manifest | None) -> str | None:
    return incompatibility(host.info.compatibilities, manifest.compatibility) if manifest else None


def _hot_on(hosts: list[WorkerHandle], state: str) -> list[str]:
    """From before this API server started."""
    return [host.id for host in hosts if state in host.info.hot]


def _cost(host: WorkerHandle, holders: list[str]) -> tuple[bool, bool, bool, float]:
    """Last comes a host that is full of open VMs, since they may never end."""
    distance = _OTHER if host.id not in holders else _MAKER if host.id == holders[0] else _HOLDER
    return host.full, len(host.vms) >= host.info.max_vms, host.load >= 1, host.load + distance
