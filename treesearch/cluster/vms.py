"""The `VmManager` of a cluster: each call goes to the host that has its VM, or to one chosen for it."""

import asyncio
import logging
import shutil
import signal
from collections.abc import Awaitable, Callable, Collection, Iterable
from contextlib import suppress
from functools import partialmethod
from typing import Any, cast

from storage.concurrency import BackgroundTasks, uncancellable
from storage.maps import Volume
from treesearch.cluster.actor import ActorConfig
from treesearch.cluster.connect import become_api_server, join
from treesearch.cluster.handle import WorkerHandle
from treesearch.cluster.membership import RESOURCE, Member, Membership
from treesearch.cluster.scheduler import Scheduler
from treesearch.cluster.store import ClusterStore
from treesearch.errors import GuestDied, HostLost, TreesearchError, Unreachable
from treesearch.models.actions import Action, Observation
from treesearch.models.network import Network
from treesearch.models.records import HostRecord
from treesearch.settings import Settings
from treesearch.worker import Allowance, Capture
from treesearch.worker.claims import ClaimWriter
from treesearch.worker.features import Feature, require_features
from vmm.machine import MachineConfig
from vmm.manifest import Manifest
from vmm.probe.choice import StoredSnapshots

log = logging.getLogger(__name__)

_STRAGGLER_SECONDS, _STATUS_SECONDS = 30, 10


class ClusterVms:
    def __init__(self, settings: Settings, claims: ClaimWriter) -> None:
        join(settings.ray or "auto", settings.data_dir)
        self._settings, self._claims = settings, claims
        self._background = BackgroundTasks()
        self._members = Membership(self._background)
        self.blobs = ClusterStore(settings, claims, self._members, self._background)
        self._scheduler = Scheduler(self._members, settings.queue_seconds)
        self._vms: dict[str, WorkerHandle] = {}
        self._failure: Exception | None = None

    async def become_api_server(self) -> None:
        """Waits until the Ray cluster has no other."""
        self._role = await become_api_server()

    async def start(self, present: str | None = None, stored: Callable[[], StoredSnapshots] = StoredSnapshots) -> str:
        """Returns once a host is ready, and the others have had a moment to be."""
        (self._settings.data_dir / "run").mkdir(exist_ok=True)  # Left by a crash, as on one host.
        config = ActorConfig.of(self._settings, self._claims.repository)
        self._background.start(self._follow_hosts(config, stored))
        log.info("Waiting for a host: a Ray node with the resource %r", RESOURCE)
        while not self._members.attached():
            await self._members.change()
        with suppress(TimeoutError):
            async with asyncio.timeout(_STRAGGLER_SECONDS):
                while self._members.are_starting():
                    await self._members.change()
        await self.blobs.start()
        versions = [host.info.base_version for host in self._members.attached()]
        self._base_version = present if present in versions else max(versions, key=versions.count, default=present)
        return self._base_version or ""

    async def stop(self) -> None:
        """The actors stay, with their caches and hot VMs, for the next API server."""
        await self._background.drain(cancel=True)
        shutil.rmtree(self._settings.data_dir / "run", ignore_errors=True)
        if self._failure:
            raise self._failure

    async def _follow_hosts(self, config: ActorConfig, stored: Callable[[], StoredSnapshots]) -> None:
        """A process cannot join Ray twice. So if this ends, it stops in good order, and fails, to be started again."""
        try:
            await self._members.follow(config, self._claims.server, stored)
        except Exception as error:
            self._failure = error
            log.error("Stopping: %s", error, exc_info=not isinstance(error, Unreachable))
        signal.raise_signal(signal.SIGTERM)
        # The second cuts requests short. Ray will soon end this process, and the sandboxes have yet to be paused.
        await asyncio.sleep(self._settings.host_timeout_seconds / 6)
        signal.raise_signal(signal.SIGTERM)

    # The hosts

    @property
    def max_vms(self) -> int:
        return sum(host.info.max_vms for host in self._members.ready()) or self._settings.max_vms

    @property
    def capacity(self) -> int:
        ready, attached = self._members.ready(), self._members.attached()
        leaving = sum(host.guests for host in attached) - sum(host.guests for host in ready) if attached != ready else 0
        return self.max_vms + leaving + sum(host.doing["uploads"] for host in attached)

    @property
    def is_failing(self) -> bool:
        return any(host.attachment.is_failing for host in self._members.attached())

    async def hosts(self, sandboxes: Collection[str] = ()) -> list[HostRecord]:
        async def record(member: Member, counted: set[str]) -> HostRecord:
            status, host = None, member.host
            with suppress(TreesearchError, TimeoutError):
                status = await asyncio.wait_for(host.call("vms.status"), _STATUS_SECONDS) if host else None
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
                await self.blobs.upload(unsent)

    def is_leaving(self, vm: str) -> bool:
        host = self._vms.get(vm)
        return bool(host and (host.gone.is_set() or self._members.all[host.id].draining))

    async def crowded(self, vms: list[str]) -> list[str]:
        async def on(host: WorkerHandle) -> list[str]:
            with suppress(HostLost):
                return list(await host.call("vms.crowded", [vm for vm in host.vms if vm in asked]))
            return []

        asked = set(vms)
        answers = await asyncio.gather(*map(on, {self._vms[vm] for vm in asked & self._vms.keys()}))
        return [vm for answer in answers for vm in answer]

    def require_features(self, runtime: str, features: Iterable[Feature]) -> None:
        require_features(runtime, features)

    async def can_restore(self, manifest: Manifest) -> bool:
        return self._scheduler.can_restore(manifest)

    # Work that any host may do

    async def step(
        self,
        manifest: Manifest,
        action: Action,
        network: Network | None = None,
        allowance: Allowance | None = None,
        scope: str | None = None,
    ) -> Capture:
        async def step(host: WorkerHandle) -> Capture:
            capture = await self._capture_on(
                host, "vms.step", manifest, action, network, allowance, scope, upload=False
            )
            if action.wait_for_upload:
                with host.without_vm("uploads"):
                    await self.blobs.upload_ahead(capture.pin)
            return capture

        return await self._scheduler.run(manifest, step)

    async def base(self, packages: tuple[str, ...] = (), warm_up: str = "") -> Capture:
        return await self._build("vms.base", packages, warm_up)

    async def bare(self, machine_config: MachineConfig) -> Capture:
        return await self._build("vms.bare", machine_config)

    async def new_disk(self, bare: Manifest, contents: Volume | None = None) -> Capture:
        return await self._build("vms.new_disk", bare, contents)

    async def warm(self, manifest: Manifest, up_to: int | None = None, has_network: bool = False) -> None:
        await self._scheduler.run(manifest, lambda host: host.call("vms.warm", manifest, up_to, has_network))

    async def expect(self, manifest: Manifest) -> None:
        await self._members.broadcast("vms.expect", manifest)

    async def make_room(self) -> None:
        await self._members.broadcast("vms.make_room")

    async def forget(self, states: set[str]) -> None:
        self._scheduler.forget(states)
        await self._members.broadcast("vms.forget", states)

    async def free_images(self, near: Manifest, everything: bool = False) -> None:
        await self._members.broadcast("vms.free_images", near, everything)

    async def open(self, manifest: Manifest, network: Network | None = None, beside: str | None = None) -> str:
        near = self._vms.get(beside or "")

        def open(host: WorkerHandle) -> Awaitable[str]:
            return self._open_on(host, "vms.open", manifest, network, beside if host is near else None)

        def preferred(host: WorkerHandle) -> bool:
            return host is near and (not host.full or all(each.full for each in self._members.ready()))

        return await self._scheduler.run(manifest, open, preferred)

    async def boot(
        self,
        manifest: Manifest,
        machine_config: MachineConfig,
        network: Network | None = None,
        runtime: str | None = None,
    ) -> str:
        def boot(host: WorkerHandle) -> Awaitable[str]:
            return self._open_on(host, "vms.boot", manifest, machine_config, network, runtime)

        return await self._scheduler.run(None, boot, runtime=runtime or manifest.runtime)

    # Work on an open VM

    async def _forward(self, method: str, vm: str, /, *arguments: Any, **options: Any) -> Any:
        return await self._host_of(vm).call(method, vm, *arguments, **options)

    call = partialmethod(_forward, "vms.call")
    settle = partialmethod(_forward, "vms.settle")
    set_network = partialmethod(_forward, "vms.set_network")
    pause = partialmethod(_forward, "vms.pause")
    resume = partialmethod(_forward, "vms.resume")
    reclaim = partialmethod(_forward, "vms.reclaim")

    async def run(self, vm: str, action: Action) -> Observation:
        with (host := self._host_of(vm)).at_work(), host.without_vm("commands"):
            return cast(Observation, await host.call("vms.run", vm, action))

    async def capture_disk(self, vm: str, bare: Manifest) -> Capture:
        return await self._capture_on(self._host_of(vm), "vms.capture_disk", vm, bare)

    async def capture(self, vm: str, resume: bool = True, scope: str | None = None) -> Capture:
        """If the upload fails the VM builds on that capture all the same, so its next one takes the blobs over."""
        host = self._host_of(vm)
        pending = host.vms[vm]
        pending.append(self.blobs.adopt(host, await host.call("vms.capture", vm, resume, scope)))
        for capture in pending:
            await self.blobs.upload_ahead(capture.pin, keep=True)
        whole = Capture.merged(pending)
        whole.pin = await self.blobs.pin(set(whole.blobs))
        while pending:
            await self.blobs.release(pending.pop().pin)
        self._scheduler.note(whole.manifest.state, host)
        return whole

    async def check_stalls(self, vm: str, timeout: float) -> None:
        await self._host_of(vm).call("vms.check_stalls", vm, timeout)

    async def allow(self, vm: str, allowance: Allowance | None) -> None:
        with suppress(GuestDied):  # Its next use will say so.
            await self._host_of(vm).call("vms.allow", vm, allowance)

    async def is_sound(self, vm: str) -> bool:
        with suppress(GuestDied):
            return bool(await self._host_of(vm).call("vms.is_sound", vm))
        return False

    async def close(self, vm: str) -> None:
        if host := self._vms.pop(vm, None):
            try:
                with suppress(HostLost):
                    await uncancellable(host.call("vms.close", vm))
            finally:
                for capture in host.vms.pop(vm):
                    await self.blobs.release(capture.pin, abandon=True)

    def _host_of(self, vm: str) -> WorkerHandle:
        if vm not in self._vms:
            raise GuestDied("the VM has been closed")
        return self._vms[vm]

    async def _build(self, method: str, *arguments: Any) -> Capture:
        """A capture that starts from no snapshot. Its guest must be like that of `base`."""
        return await self._scheduler.run(
            None,
            lambda host: self._capture_on(host, method, *arguments),
            lambda host: host.info.base_version == self._base_version,
        )

    async def _capture_on(self, host: WorkerHandle, method: str, *arguments: Any, upload: bool = True) -> Capture:
        capture = self.blobs.adopt(host, await host.call(method, *arguments))
        if upload:
            await self.blobs.upload_ahead(capture.pin)
        self._scheduler.note(capture.manifest.state, host)
        return capture

    async def _open_on(self, host: WorkerHandle, method: str, *arguments: Any) -> str:
        def note(vm: str) -> str:
            """As the scheduler stops counting the call, and no sooner, or the host would look fuller than it is."""
            self._vms[vm], host.vms[vm] = host, []
            return vm

        async def undo() -> None:
            with suppress(TreesearchError):
                await self.close(note(await opening))

        opening = self._background.start(host.call(method, *arguments), awaited=True)
        try:
            return note(await asyncio.shield(opening))
        except asyncio.CancelledError:  # Cancelled in Ray, it might succeed unheard, and the VM would have no owner.
            self._background.start(undo())
            raise
