"""Starting sandboxes: from a template, a snapshot, a node or another sandbox."""

import asyncio
from contextlib import ExitStack, nullcontext
from dataclasses import replace

from storage.concurrency import KeyedLock, gather_all, uncancellable
from treesearch.context import Context
from treesearch.errors import InvalidRequest, NotFound, TreesearchError
from treesearch.lineage import new_id
from treesearch.lineage.sandboxes import SandboxRow, SandboxSpec
from treesearch.lineage.templates import HIDDEN
from treesearch.models.records import SandboxRecord
from treesearch.sandboxes.runtime import SandboxRuntime, locked
from treesearch.sandboxes.snapshots import SnapshotManager
from treesearch.sandboxes.state import Sandbox

Outcome = SandboxRow | TreesearchError


class SandboxLauncher:
    def __init__(self, context: Context, runtime: SandboxRuntime, snapshots: SnapshotManager) -> None:
        self._context, self._lineage, self._runtime, self._snapshots = context, context.lineage, runtime, snapshots
        self._key_locks = KeyedLock()

    async def create(self, spec: SandboxSpec, **hardware: int) -> SandboxRow:
        """Other hardware than its source has means a reboot."""
        if spec.network and not self._context.settings.network:
            raise InvalidRequest("this server has networking off; start it with TREESEARCH_NETWORK=true")
        return await uncancellable(self._create(spec, hardware))

    async def branch(self, node: str, count: int) -> list[SandboxRecord]:
        """All of them, or none."""
        self._context.require_forks(count)
        return await self._all_or_none(await self._start_many(node, SandboxSpec(source=node), count))

    async def fork(self, id: str, count: int) -> list[SandboxRecord]:
        """All of them, or none."""
        return await self._all_or_none(await self.fork_each(id, count))

    async def fork_each(self, id: str, count: int, timeout: float | None = None) -> list[Outcome]:
        """Copies of it as it is now, from one capture. They have its options, and its timeout unless given one."""
        most = self._context.worker.vms.max_vms
        if not 1 <= count <= most:
            raise InvalidRequest(f"a sandbox forks 1 to {most} ways, not {count}; ask for fewer or raise max_vms")
        with ExitStack() as holds:
            node, spec = await self._capture(id, holds)
            spec.first_timeout = timeout
            return await self._start_many(node, spec, count)

    async def _create(self, spec: SandboxSpec, hardware: dict[str, int]) -> SandboxRow:
        async with self._key_locks[spec.key] if spec.key else nullcontext():
            if spec.key and (earlier := self._lineage.sandboxes.by_key(spec.key)):
                return earlier
            with ExitStack() as holds:
                node, reboot = await self._resolve(spec.source, id := new_id(), holds)
                tree = self._lineage.nodes.header(node).tree
                machine_config = self._lineage.nodes.manifest(node).machine_config
                try:
                    reboot |= replace(machine_config, **hardware) != machine_config
                    return await self._runtime.start(id, node, spec, reboot, **hardware)
                except BaseException:
                    holds.close()
                    await self._snapshots.purge_ephemeral(tree)
                    raise

    async def _resolve(self, source: str, id: str, holds: ExitStack) -> tuple[str, bool]:
        """The node that `source` means, held, and whether only its disk counts. A template means a new tree."""
        lineage = self._lineage
        if not source.startswith(HIDDEN) and (template := lineage.templates.find(source)):
            async with lineage.writing():
                tree = lineage.trees.get(lineage.trees.add(None, template))
                lineage.sandboxes.ephemeral.add_root(tree.root, tree.id, id)
                holds.enter_context(self._context.protect(tree.root))
            return tree.root, False
        node, reboot = (found.node, found.reboot) if (found := self._snapshots.find(source)) else (source, False)
        try:
            holds.enter_context(self._context.protect(node))
        except NotFound:
            known = ", ".join(template.name for template in lineage.templates.listed()[:20])
            raise NotFound(f"there is no template, snapshot or node {source!r}; the templates are: {known}") from None
        return node, reboot

    @locked
    async def _capture(self, sandbox: Sandbox, holds: ExitStack) -> tuple[str, SandboxSpec]:
        holds.enter_context(self._context.protect(node := await self._runtime.as_node(sandbox)))
        return node, sandbox.row.spec()

    @locked
    async def _discard(self, sandbox: Sandbox) -> None:
        await self._runtime.delete(sandbox)

    async def _start_many(self, node: str, spec: SandboxSpec, count: int) -> list[Outcome]:
        at_once = asyncio.Semaphore(self._context.settings.max_forks)

        async def start() -> Outcome:
            try:
                async with at_once:
                    return await self._runtime.start(new_id(), node, spec)
            except TreesearchError as error:
                return error

        with self._context.protect(node):
            return await uncancellable(gather_all(*(start() for _ in range(count))))

    async def _all_or_none(self, outcomes: list[Outcome]) -> list[SandboxRecord]:
        started = [each for each in outcomes if isinstance(each, SandboxRow)]
        for failure in outcomes:
            if isinstance(failure, TreesearchError):
                await gather_all(*(self._discard(each.id) for each in started))
                raise failure
        return [row.record() for row in started]
