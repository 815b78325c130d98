"""The verbs on sandboxes."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

from treesearch.collector import Collector
from treesearch.context import Context, Guest
from treesearch.errors import Conflict, GuestDied, HostLost, InvalidRequest
from treesearch.guest.allowlist import require_allowed
from treesearch.lineage.sandboxes import SandboxRow, SandboxSpec, after
from treesearch.models.actions import Action, Observation
from treesearch.models.network import Network
from treesearch.models.records import NodeRecord, SandboxRecord
from treesearch.replication.barrier import UploadBarrier
from treesearch.sandboxes.history import History
from treesearch.sandboxes.launcher import SandboxLauncher
from treesearch.sandboxes.lifecycle import LifecycleController
from treesearch.sandboxes.runtime import SandboxRuntime
from treesearch.sandboxes.snapshots import SnapshotManager
from treesearch.sandboxes.state import RunningSandbox, Sample


@dataclass(frozen=True)
class SandboxAccess:
    """What traffic to a sandbox must show, and the variables that its commands get."""

    token: str | None
    traffic_token: str
    private: bool
    env: dict[str, str]


class SandboxManager:
    def __init__(self, context: Context, collector: Collector, barrier: UploadBarrier) -> None:
        self._context, self._lineage, self._worker = context, context.lineage, context.worker
        self._records = context.lineage.sandboxes
        self._vms = SandboxRuntime(context, barrier)
        self.snapshots = SnapshotManager(context, self._vms, collector)
        self.starting = SandboxLauncher(context, self._vms, self.snapshots)

    async def start(self) -> None:
        async with self._lineage.writing():
            self._records.recover()
        self._keeper = self._context.background.start(
            LifecycleController(self._context, self._vms, self.snapshots).run()
        )

    async def pause_all(self) -> None:
        """For a shutdown. Their owners will find them as they were."""
        self._keeper.cancel()

        async def doze(entry: SandboxRow) -> None:
            if entry.state == "running":
                await self._vms.suspend(entry.id, dormant=True)

        await asyncio.gather(*(self._vms.locked(each, doze) for each in self._vms.live), return_exceptions=True)

    async def branch(self, node: str, count: int) -> list[SandboxRecord]:
        """All of them, or none."""
        self._context.require_forks(count)
        return await self.starting.all_or_none(await self.starting.waves(node, SandboxSpec(source=node), count))

    def open_vms(self) -> list[str]:
        return [live.vm for live in self._vms.live.values()]

    def access(self, sandbox: str) -> SandboxAccess:
        return _access(self._records.entry(sandbox))

    def all_access(self) -> dict[str, SandboxAccess]:
        return {entry.id: _access(entry) for entry in self._records.entries()}

    @asynccontextmanager
    async def guest(self, sandbox: str, wake: bool = True) -> AsyncIterator[Guest]:
        """The sandbox's VM. Work in it carries on through a checkpoint, but not through a rollback or a pause.

        Without `wake`, a paused sandbox resumes only if it allows that. It is not idle while the block is open.
        """

        async def enter(entry: SandboxRow) -> RunningSandbox:
            if entry.paused_by_user and not wake and (entry.reboot or not entry.options.auto_resume):
                raise Conflict(f"sandbox {sandbox} is paused; connect to it to resume it")
            return use.enter_context((await self._vms.running(sandbox)).using())

        with ExitStack() as use:
            live = await self._vms.locked(sandbox, enter)
            try:
                yield Guest(self._worker.vms, live.vm)
            except HostLost as error:
                raise HostLost(f"{error}; resume sandbox {sandbox} at its last node") from error
            except GuestDied as error:
                async with self._vms.lock(sandbox):
                    if self._vms.live.get(sandbox) is not live:
                        raise Conflict(f"sandbox {sandbox} was rolled back, paused or deleted meanwhile") from error
                raise GuestDied(f"{error}; roll the sandbox back or delete it") from error

    async def run(self, sandbox: str, action: Action) -> Observation:
        require_allowed(action, self._lineage.templates.programs(self._records.entry(sandbox).tree))
        async with self._vms.lock(f"{sandbox} key {action.key}") if action.key else nullcontext():
            if (live := self._vms.live.get(sandbox)) and (earlier := live.earlier(action)):
                return earlier
            async with self.guest(sandbox) as guest:
                observation = await self.history(sandbox, guest).record(action.payload(), guest.run(action))
            if action.key and (live := self._vms.live.get(sandbox)) and live.vm == guest.vm:
                live.keyed.append((action, observation))
            return observation

    def history(self, sandbox: str, guest: Guest) -> History:
        """Where to note the work that is done in `guest`. If that VM has ended, nothing reads it."""
        live = self._vms.live.get(sandbox)
        return live.history if live and live.vm == guest.vm else History()

    async def checkpoint(self, sandbox: str) -> NodeRecord:
        async def checkpoint(_: SandboxRow) -> NodeRecord:
            return self._lineage.nodes.get(await self._vms.record(sandbox, transient=False))

        return await self._vms.locked(sandbox, checkpoint)

    async def rollback(self, sandbox: str, node: str) -> SandboxRecord:
        async def rollback(entry: SandboxRow) -> SandboxRecord:
            if self._lineage.nodes.header(node).tree != entry.tree:
                raise InvalidRequest(f"node {node} is in another tree than sandbox {sandbox}; branch it instead")
            with self._context.holding(node) as target:
                present = self._lineage.nodes.manifest(entry.node)
                await self._worker.blobs.verify(present, target, list(self._lineage.blobs.of([node])))
                await self._vms.move(entry, node, recovered=False, reboot=False)
            return self._records.get(sandbox)

        return await self._vms.locked(sandbox, rollback)

    async def pause(self, sandbox: str, reboot: bool = False, strict: bool = False) -> SandboxRecord:
        """Capture it as a node and end its VM. With `strict`, one that is paused already is a conflict."""

        async def pause(entry: SandboxRow) -> SandboxRecord:
            if not entry.paused_by_user:
                expires = after(entry.options.retention)
                await self._vms.suspend(sandbox, dormant=False, reboot=reboot, expires=expires)
            elif strict:
                raise Conflict(f"sandbox {sandbox} is paused already")
            return self._records.get(sandbox)

        return await self._vms.locked(sandbox, pause)

    async def resume(
        self, sandbox: str, timeout: float | None = None, reboot: bool = False, **hardware: int
    ) -> SandboxRow:
        """If it has a time to live, that is then at least `timeout`. Only one that was paused reboots."""

        async def resume(entry: SandboxRow) -> SandboxRow:
            if entry.paused_by_user and (reboot or hardware):
                await self._vms.reboot(sandbox, **hardware)
            await self._vms.running(sandbox)
            expires = self._records.entry(sandbox).expires
            if (
                timeout is not None
                and expires is not None
                and (entry.paused_by_user or time.time() + timeout > expires)
            ):
                await self._update(sandbox, expires=after(timeout))
            return self._records.entry(sandbox)

        return await self._vms.locked(sandbox, resume)

    async def expire_in(self, sandbox: str, seconds: float) -> None:
        """Move the end of this run only."""

        async def expire_in(entry: SandboxRow) -> None:
            if entry.paused_by_user:
                raise Conflict(f"sandbox {sandbox} is paused; give the timeout when you connect to it")
            await self._update(sandbox, expires=after(seconds))

        await self._vms.locked(sandbox, expire_in)

    async def update(self, sandbox: str, **lifetime: Any) -> SandboxRecord:
        """Change fields of its `Lifetime`. A new timeout or retention counts from now."""

        async def update(entry: SandboxRow) -> SandboxRecord:
            options, clock = (
                entry.options.model_copy(update=lifetime),
                "retention" if entry.paused_by_user else "timeout",
            )
            expires = after(lifetime[clock]) if clock in lifetime else entry.expires
            await self._update(sandbox, options=options, expires=expires)
            if live := self._vms.live.get(sandbox):
                live.idle_after = options.idle_after
                if live.frozen:
                    await self._vms.running(sandbox)
            return self._records.get(sandbox)

        return await self._vms.locked(sandbox, update)

    async def set_network(self, sandbox: str, network: Network | None, echo: dict[str, Any]) -> None:
        async def set_network(entry: SandboxRow) -> None:
            if not entry.paused_by_user:
                await self._worker.vms.set_network((await self._vms.running(sandbox)).vm, network)
            await self._update(sandbox, network=network or False, echo=entry.echo | echo)

        await self._vms.locked(sandbox, set_network)

    async def samples(self, sandbox: str) -> list[Sample]:
        """Its load now, and whenever it was asked before. Asking wakes nothing, and does not count as activity."""

        async def samples(_: SandboxRow) -> list[Sample]:
            if (live := self._vms.live.get(sandbox)) and not live.frozen:
                live.samples.append(Sample.of(await self._worker.vms.call(live.vm, "health")))
            return list(live.samples) if live else []

        return await self._vms.locked(sandbox, samples)

    async def delete(self, sandbox: str) -> None:
        async def delete(entry: SandboxRow) -> None:
            await self._vms.delete(sandbox)
            await self.snapshots.tidy(entry.tree)

        await self._vms.locked(sandbox, delete)

    async def _update(self, sandbox: str, **changes: object) -> None:
        async with self._lineage.writing():
            self._records.update(sandbox, **changes)


def _access(entry: SandboxRow) -> SandboxAccess:
    return SandboxAccess(entry.token, entry.issued_traffic_token, entry.traffic_token is not None, entry.options.env)
