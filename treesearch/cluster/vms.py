"""All the hosts as one Worker: each call goes to the host that has its VM, or to one that is chosen for it."""

import asyncio
import logging
import os
import shutil
import signal
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from typing import Any, TypeVar, cast

from storage.concurrency import in_thread, uncancellable
from storage.maps import Volume
from treesearch.cluster.actor import ActorConfig, WorkerActor
from treesearch.cluster.connect import become_api_server, join
from treesearch.cluster.handle import WorkerHandle
from treesearch.cluster.membership import RESOURCE, Member, Membership
from treesearch.cluster.scheduler import Scheduler
from treesearch.cluster.store import ClusterStore, Remote
from treesearch.errors import GuestDied, HostLost, TreesearchError, Unreachable
from treesearch.models.actions import Action, Observation
from treesearch.models.network import Network
from treesearch.models.records import HostRecord, HostStatus
from treesearch.settings import Settings
from treesearch.worker import Capture
from treesearch.worker.host_vms import HostVms
from vmm.machine import MachineConfig
from vmm.manifest import Manifest
from vmm.probe.choice import StoredSnapshots

log = logging.getLogger(__name__)
Method = TypeVar("Method", bound=Callable[..., Any])

_STRAGGLER_SECONDS, _STATUS_SECONDS = 30, 10


def _on_its_host(method: Method) -> Method:
    """For a method whose first argument is an open VM."""

    async def forward(self: "ClusterWorker", vm: str, /, *arguments: Any, **options: Any) -> Any:
        return await self._host_of(vm).call(method.__name__, vm, *arguments, **options)

    return cast(Method, forward)


def _on_a_builder(method: Method) -> Method:
    """For a method that makes a capture out of no snapshot. Its guest must be like that of `base`."""

    async def forward(self: "ClusterWorker", *arguments: Any) -> Capture:
        return await self._routing.run(
            None,
            lambda host: self._make(host, method.__name__, *arguments),
            lambda host: host.welcome.base_version == self._base_version,
        )

    return cast(Method, forward)


class ClusterWorker(ClusterStore):
    def __init__(self, settings: Settings, remote: Remote, actor: type[WorkerActor] = WorkerActor) -> None:
        join(settings.ray or "auto", settings.data_dir)
        super().__init__(settings, remote, Membership(actor))
        self._routing = Scheduler(self._members, settings.queue_seconds)
        self._vms: dict[str, WorkerHandle] = {}
        self._cut_off: Unreachable | None = None

    async def become_api_server(self) -> None:
        """Waits until the Ray cluster has no other."""
        self._title = await become_api_server()

    async def start(self, present: str | None = None, stored: Callable[[], StoredSnapshots] = StoredSnapshots) -> str:
        """Returns once a host is ready, and the others have had a moment to be."""
        (self._settings.data_dir / "run").mkdir(exist_ok=True)  # Left by a crash, as on one host.
        terms = ActorConfig.of(self._settings, await self._repository.connect())
        self._background.start(self._stop_after(self._members.start(terms, self._repository.server, stored)))
        log.info("Waiting for a host: a Ray node with the resource %r", RESOURCE)
        while not self._members.attached():
            await self._members.change()
        with suppress(TimeoutError):
            async with asyncio.timeout(_STRAGGLER_SECONDS):
                while self._members.are_starting():
                    await self._members.change()
        self._assemble()
        if own := await in_thread(self._store.unevictable):
            log.info("Uploading the %d blobs that only this data directory has", len(own))
            # No host made these, so a damaged one is no reason to wait for one to rejoin.
            await self._repository.send(own, lambda: HostVms.upload(self, own))
        versions = [host.welcome.base_version for host in self._members.attached()]
        self._base_version = present if present in versions else max(versions, key=versions.count, default=present)
        return self._base_version or ""

    async def stop(self) -> None:
        await self._background.drain(cancel=True)
        await self._members.stop()
        shutil.rmtree(self._settings.data_dir / "run", ignore_errors=True)
        if self._cut_off:
            raise Unreachable(f"{self._cut_off}; start Ray here again, and then this server")

    async def _stop_after(self, following: Awaitable[Unreachable]) -> None:
        """A process cannot join Ray twice, so it stops in good order, and fails, to be started again."""
        self._cut_off = await following
        log.error("Stopping, since %s", self._cut_off)
        signal.raise_signal(signal.SIGTERM)
        # The second cuts requests short. Ray will soon end this process, and the sandboxes have yet to be paused.
        await asyncio.sleep(self._settings.host_timeout_seconds / 6)
        signal.raise_signal(signal.SIGTERM)

    # The hosts

    @property
    def max_vms(self) -> int:
        return sum(host.welcome.max_vms for host in self._members.ready()) or self._settings.max_vms

    async def status(self) -> HostStatus:
        """The sum over the hosts."""
        each = [host.status for host in await self.hosts([]) if host.status]
        total: dict[str, Any] = {}
        for name, field in HostStatus.model_fields.items():
            values = [getattr(status, name) for status in each]
            total[name] = ", ".join(sorted(set(values))) if field.annotation is str else sum(values)
        return HostStatus(**total | {"pid": os.getpid()})

    async def hosts(self, sandboxes: Collection[str] = ()) -> list[HostRecord]:
        async def record(member: Member, counted: set[str]) -> HostRecord:
            status, host = None, member.host
            with suppress(TreesearchError, TimeoutError):
                status = await asyncio.wait_for(host.call("status"), _STATUS_SECONDS) if host else None
            known = {"id": member.id, "name": member.name, "state": member.state, "problem": member.problem}
            return HostRecord(**known, sandboxes=len(counted & host.vms.keys()) if host else 0, status=status)

        members, counted = sorted(self._members.all.values(), key=lambda each: (each.name, each.id)), set(sandboxes)
        return await asyncio.gather(*(record(member, counted) for member in members))

    async def drain(self, host: str, draining: bool) -> None:
        """Its sandboxes move by themselves: see `is_leaving`."""
        member = self._members.all[host]
        member.draining = draining
        self._members.announce()
        if attached := member.host:
            await attached.call("mark_draining", draining)
            if draining and (unsent := set(attached.unsent)):
                await self._repository.send(unsent, lambda: self.upload(unsent))

    def is_leaving(self, vm: str) -> bool:
        host = self._vms.get(vm)
        return bool(host and (host.gone.is_set() or self._members.all[host.id].draining))

    async def crowded(self, vms: list[str]) -> list[str]:
        async def on(host: WorkerHandle) -> list[str]:
            with suppress(HostLost):
                return list(await host.call("crowded", [vm for vm in host.vms if vm in asked]))
            return []

        asked = set(vms)
        answers = await asyncio.gather(*map(on, {self._vms[vm] for vm in asked & self._vms.keys()}))
        return [vm for answer in answers for vm in answer]

    # Work that any host may do

    base = _on_a_builder(HostVms.base)
    bare = _on_a_builder(HostVms.bare)
    new_disk = _on_a_builder(HostVms.new_disk)

    async def step(self, manifest: Manifest, action: Action, network: Network | None = None) -> Capture:
        return await self._routing.run(
            manifest, lambda host: self._make(host, "step", manifest, action, network, secure=action.wait_for_upload)
        )

    async def warm(self, manifest: Manifest) -> None:
        await self._routing.run(manifest, lambda host: host.call("warm", manifest))

    async def expect(self, manifest: Manifest) -> None:
        await self._everywhere("expect", manifest)

    async def open(self, manifest: Manifest, network: Network | None = None, beside: str | None = None) -> str:
        near = self._vms.get(beside or "")

        def open(host: WorkerHandle) -> Awaitable[str]:
            return self._open_on(host, "open", manifest, network, beside if host is near else None)

        return await self._routing.run(manifest, open, lambda host: host is near)

    async def boot(self, machine_config: MachineConfig, disk: Volume, network: Network | None = None) -> str:
        return await self._routing.run(None, lambda host: self._open_on(host, "boot", machine_config, disk, network))

    # Work on an open VM

    call = _on_its_host(HostVms.call)
    settle = _on_its_host(HostVms.settle)
    set_network = _on_its_host(HostVms.set_network)
    pause = _on_its_host(HostVms.pause)
    resume = _on_its_host(HostVms.resume)
    reclaim = _on_its_host(HostVms.reclaim)
    resident_bytes = _on_its_host(HostVms.resident_bytes)

    async def run(self, vm: str, action: Action) -> Observation:
        with (host := self._host_of(vm)).at_work():
            return cast(Observation, await host.call("run", vm, action))

    async def capture_disk(self, vm: str, bare: Manifest) -> Capture:
        return await self._make(self._host_of(vm), "capture_disk", vm, bare)

    async def capture(self, vm: str, resume: bool = True) -> Capture:
        """If the upload fails the VM stands on that capture all the same, so its next one takes the blobs over."""
        host = self._host_of(vm)
        owed = host.vms[vm]
        owed.append(last := self._adopt(host, await host.call("capture", vm, resume)))
        for capture in owed:
            await self._secure(capture.pin)
        self._routing.note(last.manifest.state, host)
        whole = Capture.merged(owed)
        self._leases[whole.pin][0].keep(whole.blobs)
        for capture in owed[:-1]:
            await self.release(capture.pin)
        owed.clear()
        return whole

    async def is_sound(self, vm: str) -> bool:
        with suppress(GuestDied):
            return bool(await self._host_of(vm).call("is_sound", vm))
        return False

    async def close(self, vm: str) -> None:
        if host := self._vms.pop(vm, None):
            try:
                with suppress(HostLost):
                    await uncancellable(host.call("close", vm))
            finally:
                for capture in host.vms.pop(vm):
                    await self.release(capture.pin, abandon=True)

    def _host_of(self, vm: str) -> WorkerHandle:
        if vm not in self._vms:
            raise GuestDied("the VM has been closed")
        return self._vms[vm]

    async def _make(self, host: WorkerHandle, method: str, *arguments: Any, secure: bool = True) -> Capture:
        capture = self._adopt(host, await host.call(method, *arguments))
        if secure:
            await self._secure_or_abandon(capture.pin)
        else:
            self._leave_unsent(host, capture)
        self._routing.note(capture.manifest.state, host)
        return capture

    async def _open_on(self, host: WorkerHandle, method: str, *arguments: Any) -> str:
        async def open() -> str:
            vm: str = await host.call(method, *arguments)
            self._vms[vm], host.vms[vm] = host, []
            return vm

        async def undo() -> None:
            with suppress(TreesearchError):
                await self.close(await opening)

        opening = asyncio.create_task(open())
        try:
            return await asyncio.shield(opening)
        except asyncio.CancelledError:  # Cancelled in Ray, it might succeed unheard, and the VM would have no owner.
            self._background.start(undo())
            raise
