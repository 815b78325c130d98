"""The verbs on sandboxes."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, ExitStack, asynccontextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from storage.concurrency import KeyedLock, gather_all, uncancellable
from treesearch.builds.forms import TemplateForms
from treesearch.collector import Collector
from treesearch.context import Context, outcome
from treesearch.errors import Conflict, GuestDied, HostLost, InvalidRequest, NotFound, TreesearchError
from treesearch.guest.allowlist import require_allowed
from treesearch.guest.client import GuestClient, GuestHealth
from treesearch.lineage import new_id
from treesearch.lineage.command_keys import KeyedCommand
from treesearch.lineage.projects import AccessScope
from treesearch.lineage.sandboxes import SandboxRow, SandboxSpec, deadline
from treesearch.lineage.templates import HIDDEN, TemplateRow
from treesearch.models.actions import Action, Observation
from treesearch.models.network import Network
from treesearch.models.records import NodeRecord, SandboxRecord
from treesearch.replication.barrier import UploadBarrier
from treesearch.sandboxes.history import History
from treesearch.sandboxes.keys import answer
from treesearch.sandboxes.lifecycle import LifecycleController
from treesearch.sandboxes.runtime import SandboxRuntime, locked
from treesearch.sandboxes.shutdown import SandboxSaver
from treesearch.sandboxes.snapshots import SnapshotManager
from treesearch.sandboxes.state import Sandbox, SandboxVm, State
from treesearch.worker import Feature
from vmm.machine import MachineConfig

Outcome = SandboxRow | TreesearchError


class VmEnded(Conflict):
    """A rollback, a pause or a deletion ended the VM that a request was using."""


class SandboxManager:
    def __init__(self, context: Context, collector: Collector, barrier: UploadBarrier, forms: TemplateForms) -> None:
        self._forms = forms
        self._context, self._lineage, self._worker = context, context.lineage, context.worker
        self._table, self._key_locks = context.lineage.sandboxes, KeyedLock()
        self._runtime = SandboxRuntime(context, barrier)
        self.snapshots = SnapshotManager(context, self._runtime, collector)
        self.get, self.all, self.of_project = self._table.get, self._table.all, self._table.of_project

    async def start(self) -> None:
        async with self._lineage.deleting():
            self._table.recover()
        controller = LifecycleController(self._context, self._runtime, self.snapshots)
        self._controller = self._context.background.supervise(controller.run)

    async def pause_all(self) -> None:
        """For a shutdown. They are evicted, so their owners will find them as they were."""
        self._controller.cancel()
        await SandboxSaver(self._context, self._runtime).save_all()

    def open_vms(self) -> list[str]:
        return [vm.id for vm in self._runtime.admission.vms()]

    def machine_config(self, row: SandboxRow) -> MachineConfig:
        return self._lineage.nodes.manifest(row.node).machine_config

    async def create(self, spec: SandboxSpec, **hardware: int) -> SandboxRow:
        """Other hardware than its source has means a reboot."""
        self._context.require_networking(spec.network)
        async with self._earlier_attempt(spec, 1) as earlier:
            return earlier[0] or await self._create(spec, hardware)

    async def branch(
        self, node: str, count: int, private: bool | None = None, key: str | None = None
    ) -> list[SandboxRecord]:
        """All of them, or none. A key names one request, so with a key the waves are made here."""
        self._context.require_forks(node, min(count, self._context.settings.max_forks) if key else count)
        if key:
            self._require_copies(count)
        project = self._lineage.projects.name_of_tree(self._lineage.nodes.header(node).tree)
        spec = SandboxSpec(project=project, source=node, private=private, key=key)
        spec.request = f"branch {node} {count} {spec.is_private}"
        return _records(await self._start_once(spec, count, partial(self._start_many, node, spec), all_or_none=True))

    async def fork(
        self, id: str, count: int, key: str | None = None, private: bool | None = None
    ) -> list[SandboxRecord]:
        """All of them, or none."""
        return _records(await self.fork_each(id, count, key=key, private=private, all_or_none=True))

    async def fork_each(
        self,
        id: str,
        count: int,
        timeout: float | None = None,
        key: str | None = None,
        private: bool | None = None,
        all_or_none: bool = False,
    ) -> list[Outcome]:
        """Copies of it as it is now, from one capture. They have its options, and its timeout unless given one."""
        self._require_copies(count)
        changes = {"first_timeout": timeout, "key": key, "request": f"fork {id} {count} {private}"}
        if private is not None:
            changes["private"] = private

        async def start(positions: list[int]) -> list[Outcome]:
            with ExitStack() as holds:
                node, spec = await self._capture_for_fork(id, holds)
                return await self._start_many(node, spec.model_copy(update=changes), positions)

        return await self._start_once(self.get(id).spec().model_copy(update=changes), count, start, all_or_none)

    @asynccontextmanager
    async def guest(self, id: str, wake: bool = True) -> AsyncIterator[GuestClient]:
        """The sandbox's VM. Work in it carries on through a checkpoint, but not through a rollback or a pause.

        Without `wake`, a paused sandbox resumes only if it allows that. It is not idle while the block is open.
        """
        with ExitStack() as request:
            async with _explaining_loss(*await self._begin_request(id, wake, request)) as guest:
                yield guest

    @asynccontextmanager
    async def guest_or_fork(self, id: str) -> AsyncIterator[GuestClient]:
        """For a reader, who may neither resume it nor keep it from idling. With no VM, its node is forked."""
        with ExitStack() as request:
            async with await self._begin_reading(id, request) as guest:
                yield guest

    async def run(self, id: str, action: Action) -> Observation:
        """A cancellation ends only the wait for a VM, and only without a key. envd cannot take a command back."""
        require_allowed(action, self._lineage.templates.programs(self.get(id).tree))
        begun = False

        async def run() -> Observation:
            nonlocal begun
            async with self._key_locks[id, action.key] if action.key else nullcontext():
                if action.key and (earlier := self._keyed_command(id, action.key)):
                    return answer(earlier, action)
                async with self.guest(id) as guest:
                    begun, history = True, self.history(id, guest)
                    return await history.keyed.record(action, history.record(action.payload(), guest.run(action)))

        task = self._context.detached.start(outcome(run(), f"running in sandbox {id}"))
        try:
            if isinstance(result := await asyncio.shield(task), TreesearchError):
                raise result
            return result
        finally:
            if not (begun or action.key):
                task.cancel()

    def history(self, id: str, guest: GuestClient) -> History:
        """Where to note the work that is done in `guest`. If that VM has ended, nothing reads it."""
        vm = self._runtime.vm_of(id)
        return vm.history if vm and vm.id == guest.vm else History()

    @locked
    async def checkpoint(self, sandbox: Sandbox) -> NodeRecord:
        return self._lineage.nodes.get(await self._runtime.checkpoint(sandbox, ephemeral=False))

    @locked
    async def rollback(self, sandbox: Sandbox, node: str) -> SandboxRecord:
        if self._lineage.nodes.header(node).tree != (row := sandbox.row).tree:
            raise InvalidRequest(f"node {node} is in another tree than sandbox {sandbox.id}; branch it instead")
        with self._context.protect(node) as target:
            present = self._lineage.nodes.manifest(row.node)
            await self._worker.blobs.verify(present, target, list(self._lineage.blobs.of([node])))
            await self._runtime.restore(sandbox, node, recovered=False, reboot=False)
        return sandbox.row.record()

    @locked
    async def pause(self, sandbox: Sandbox, reboot: bool = False, strict: bool = False) -> SandboxRecord:
        """Capture it as a node and end its VM. With `strict`, one that is paused already is a conflict."""
        self._context.require_features(sandbox.row.tree, _needs(reboot))
        if sandbox.state is not State.PAUSED:
            expires = deadline(sandbox.row.options.retention)
            await self._runtime.suspend(sandbox, State.PAUSED, reboot=reboot, expires=expires)
        elif strict:
            raise Conflict(f"sandbox {sandbox.id} is paused already")
        return sandbox.row.record()

    @locked
    async def resume(
        self, sandbox: Sandbox, /, timeout: float | None = None, reboot: bool = False, **hardware: int
    ) -> SandboxRow:
        """If it has a time to live, that is then at least `timeout`. Only one that was paused reboots."""
        was_paused = sandbox.state is State.PAUSED
        if was_paused and (reboot or hardware):
            await self._runtime.reboot(sandbox, **hardware)
        await self._runtime.wake(sandbox)
        expires = sandbox.row.expires
        if timeout is not None and expires is not None and (was_paused or time.time() + timeout > expires):
            await self._runtime.update(sandbox, expires=deadline(timeout))
        return sandbox.row

    @locked
    async def expire_in(self, sandbox: Sandbox, seconds: float) -> None:
        """Move the end of this run only."""
        if sandbox.state is State.PAUSED:
            raise Conflict(f"sandbox {sandbox.id} is paused; give the timeout when you connect to it")
        await self._runtime.update(sandbox, expires=deadline(seconds))

    @locked
    async def update(self, sandbox: Sandbox, /, **lifetime: Any) -> SandboxRecord:
        """Change fields of its `Lifetime`. A new timeout or retention counts from now."""
        row, clock = sandbox.row, "retention" if sandbox.state is State.PAUSED else "timeout"
        options = row.options.model_copy(update=lifetime)
        self._context.require_features(row.tree, _needs(not options.keep_memory))
        expires = deadline(lifetime[clock]) if clock in lifetime else row.expires
        await self._runtime.update(sandbox, options=options, expires=expires)
        if sandbox.vm:
            sandbox.vm.idle_after = options.idle_after
        if sandbox.state is State.FROZEN:
            await self._runtime.wake(sandbox)
        return sandbox.row.record()

    @locked
    async def set_network(self, sandbox: Sandbox, network: Network | None, e2b_fields: dict[str, Any]) -> None:
        if sandbox.state is not State.PAUSED:
            await self._worker.vms.set_network((await self._runtime.wake(sandbox)).id, network)
        await self._runtime.update(sandbox, network=network or False, e2b_fields=sandbox.row.e2b_fields | e2b_fields)

    @locked
    async def samples(self, sandbox: Sandbox) -> list[tuple[float, GuestHealth]]:
        """Its load by time: now, and whenever it was asked before. Asking wakes nothing, and is not activity."""
        if (vm := sandbox.vm) and sandbox.state is State.RUNNING:
            health = await vm.guest.health()
            vm.samples.append((time.time(), health))
        return list(vm.samples) if vm else []

    async def delete(self, id: str) -> None:
        """Even if its caller hangs up while it waits for the lock, since nobody may ask again."""
        await uncancellable(self._delete(id))

    @locked
    async def _delete(self, sandbox: Sandbox) -> None:
        tree = sandbox.row.tree
        await self._runtime.delete(sandbox)
        await self.snapshots.purge_ephemeral(tree)

    def _keyed_command(self, id: str, key: str) -> KeyedCommand | None:
        recent = (vm := self._runtime.vm_of(id)) and vm.history.keyed.by_key.get(key)
        return recent or self._table.commands.find(id, key, self.get(id).node)

    def _require_copies(self, count: int) -> None:
        most = self._worker.vms.max_vms
        if not 1 <= count <= most:
            raise InvalidRequest(f"one call starts 1 to {most} sandboxes, not {count}; ask for fewer or raise max_vms")

    @asynccontextmanager
    async def _earlier_attempt(self, spec: SandboxSpec, count: int) -> AsyncIterator[list[SandboxRow | None]]:
        """By position, the sandboxes that exist under its key. No other attempt runs during the block."""
        async with self._key_locks[spec.stored_key] if spec.key else nullcontext():
            yield [self._table.by_key(spec.at(position)) for position in range(count)]

    async def _create(self, spec: SandboxSpec, hardware: dict[str, int]) -> SandboxRow:
        needs = _needs(not spec.options.keep_memory)
        if self._template(spec):
            await self._forms.prepare(spec.project, spec.source, spec.runtime, needs=needs)
        with ExitStack() as holds:
            resolving = asyncio.ensure_future(self._resolve(spec, id := new_id(), holds))
            try:
                node, reboot = await uncancellable(resolving)
                manifest = self._lineage.nodes.manifest(node)
                if spec.runtime not in (None, manifest.runtime):
                    raise Conflict(f"{spec.source!r} is on runtime {manifest.runtime!r}, and stays there; name none")
                reboot |= replace(manifest.machine_config, **hardware) != manifest.machine_config
                self._worker.vms.require_features(manifest.runtime, needs + _needs(reboot))
                with self._context.users.under(node):
                    return await self._runtime.start(id, node, spec, reboot, **hardware)
            except BaseException:
                holds.close()
                with suppress(TreesearchError):  # It may have made a tree, even if it was cancelled meanwhile.
                    await self.snapshots.purge_ephemeral(self._lineage.nodes.header(resolving.result()[0]).tree)
                raise

    def _template(self, spec: SandboxSpec) -> TemplateRow | None:
        return None if spec.source.startswith(HIDDEN) else self._lineage.templates.find(spec.source, spec.project)

    async def _resolve(self, spec: SandboxSpec, id: str, holds: ExitStack) -> tuple[str, bool]:
        """The node that its source means, held, and whether only its disk counts. A template means a new tree."""
        lineage, project, source = self._lineage, spec.project, spec.source
        if template := self._template(spec):
            async with lineage.writing():
                if not (form := self._forms.find(template, spec.runtime)):
                    raise Conflict(f"the template {source!r} was rebuilt or pruned meanwhile; try again")
                tree = lineage.trees.get(lineage.trees.add(project, None, form))
                self._table.ephemeral.add_root(tree.root, tree.id, id)
                holds.enter_context(self._context.protect(tree.root))
            return tree.root, False
        found = self.snapshots.find(project, source)
        node, reboot = (found.node, found.reboot) if found else (source, False)
        try:
            lineage.projects.require_node(AccessScope(project), node)
            holds.enter_context(self._context.protect(node))
        except NotFound:
            known = ", ".join(lineage.templates.names(project)[:20])
            raise NotFound(f"there is no template, snapshot or node {source!r}; the templates are: {known}") from None
        return node, reboot

    @locked
    async def _capture_for_fork(self, sandbox: Sandbox, holds: ExitStack) -> tuple[str, SandboxSpec]:
        holds.enter_context(self._context.protect(node := await self._runtime.as_node(sandbox)))
        return node, sandbox.row.spec()

    @locked
    async def _discard(self, sandbox: Sandbox) -> None:
        await self._runtime.delete(sandbox)

    async def _start_many(self, node: str, spec: SandboxSpec, positions: list[int]) -> list[Outcome]:
        """If it is cancelled, those that have started are deleted."""
        at_once, started = asyncio.Semaphore(self._context.settings.max_forks), list[SandboxRow]()

        async def start(position: int) -> Outcome:
            try:
                async with at_once:
                    started.append(row := await self._runtime.start(new_id(), node, spec.at(position)))
                    return row
            except TreesearchError as error:
                return error

        with self._context.protect(node), self._context.users.under(node):
            try:
                return await gather_all(*map(start, positions))
            except BaseException:
                await self._discard_all(started)
                raise

    async def _discard_all(self, rows: list[SandboxRow]) -> None:
        async def discard(row: SandboxRow) -> None:
            with suppress(NotFound):  # It was listed already, so someone may have deleted it.
                await self._discard(row.id)

        await uncancellable(gather_all(*map(discard, rows)))

    async def _start_once(
        self, spec: SandboxSpec, count: int, start: Callable[[list[int]], Awaitable[list[Outcome]]], all_or_none: bool
    ) -> list[Outcome]:
        """Starts those that no earlier attempt has left: a crash may have cut it short."""
        async with self._earlier_attempt(spec, count) as earlier:
            missing = [position for position, row in enumerate(earlier) if not row]
            outcomes = await start(missing) if missing else []
            for failure in outcomes:
                if all_or_none and isinstance(failure, TreesearchError):
                    await self._discard_all([each for each in outcomes if isinstance(each, SandboxRow)])
                    raise failure
            return [row or outcomes.pop(0) for row in earlier]

    @locked
    async def _begin_request(self, sandbox: Sandbox, wake: bool, request: ExitStack) -> tuple[Sandbox, SandboxVm]:
        if sandbox.state is State.PAUSED and not wake and ((row := sandbox.row).reboot or not row.options.auto_resume):
            raise Conflict(f"sandbox {sandbox.id} is paused; connect to it to resume it")
        return sandbox, request.enter_context((await self._runtime.wake(sandbox)).serving())

    @locked
    async def _begin_reading(self, sandbox: Sandbox, request: ExitStack) -> AbstractAsyncContextManager[GuestClient]:
        if not (vm := sandbox.vm):
            return self._context.fork(sandbox.row.node, frozen=True)  # Or its processes would run, and use the network.
        await self._runtime.let_run(sandbox, vm)
        return _explaining_loss(sandbox, request.enter_context(vm.serving(is_use=False)))


@asynccontextmanager
async def _explaining_loss(sandbox: Sandbox, vm: SandboxVm) -> AsyncIterator[GuestClient]:
    """Its guest. If that ends during the block, the error says why, and what to do."""
    guest = vm.guest
    try:
        yield guest
    except HostLost as error:
        raise HostLost(f"{error}; resume sandbox {sandbox.id} at its last node") from error
    except GuestDied as error:
        async with sandbox.lock:
            if sandbox.vm is not vm or vm.guest is not guest or sandbox.state is State.SWAPPED:
                raise VmEnded(f"sandbox {sandbox.id} was rolled back, paused or deleted meanwhile") from error
        raise GuestDied(f"{error}; roll the sandbox back or delete it") from error


def _needs(reboot: bool) -> list[Feature]:
    return ["reboot"] if reboot else []


def _records(outcomes: list[Outcome]) -> list[SandboxRecord]:
    return [each.record() for each in outcomes if isinstance(each, SandboxRow)]
