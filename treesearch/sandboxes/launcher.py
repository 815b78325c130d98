"""How sandboxes come to be."""

import asyncio
from contextlib import ExitStack, nullcontext
from dataclasses import replace

from storage.concurrency import uncancellable
from treesearch.context import Context
from treesearch.errors import InvalidRequest, TreesearchError
from treesearch.lineage.database import new_id
from treesearch.lineage.sandboxes import SandboxRow, SandboxSpec
from treesearch.models.records import SandboxRecord
from treesearch.sandboxes.runtime import SandboxRuntime
from treesearch.sandboxes.snapshots import SnapshotManager


class SandboxLauncher:
    def __init__(self, context: Context, vms: SandboxRuntime, snapshots: SnapshotManager) -> None:
        self._context, self._vms, self._snapshots = context, vms, snapshots
        self._nodes, self._records = context.lineage.nodes, context.lineage.sandboxes

    async def create(self, plan: SandboxSpec, **hardware: int) -> SandboxRow:
        """From a template, a snapshot or a node. Other hardware than that has means a reboot."""
        if plan.network and not self._context.settings.network:
            raise InvalidRequest("this server has networking off; start it with TREESEARCH_NETWORK=true")

        async def create() -> SandboxRow:
            async with self._vms.lock(f"key {plan.key}") if plan.key else nullcontext():
                if plan.key and (earlier := self._records.by_key(plan.key)):
                    return earlier
                with ExitStack() as holds:
                    node, reboot = await self._snapshots.origin(plan.source, sandbox := new_id(), holds)
                    tree, machine_config = self._nodes.header(node).tree, self._nodes.manifest(node).machine_config
                    try:
                        reboot |= replace(machine_config, **hardware) != machine_config
                        return await self._spawn(sandbox, node, plan, hardware if reboot else None)
                    except BaseException:
                        holds.close()
                        await self._snapshots.tidy(tree)
                        raise

        return await uncancellable(create())

    async def fork(self, sandbox: str, count: int, timeout: float | None = None) -> list[SandboxRow | TreesearchError]:
        """Copies of it as it is now, from one capture. They have its options, and its timeout unless given one."""
        most = self._context.worker.vms.max_vms
        if not 1 <= count <= most:
            raise InvalidRequest(f"a sandbox forks 1 to {most} ways, not {count}; ask for fewer or raise max_vms")

        async def capture(entry: SandboxRow) -> tuple[str, SandboxSpec]:
            node, plan = await self._vms.present(entry), entry.plan()
            holds.enter_context(self._context.holding(node))
            plan.first_timeout = timeout
            return node, plan

        with ExitStack() as holds:
            node, plan = await self._vms.locked(sandbox, capture)
            return await self.waves(node, plan, count)

    async def all_or_none(self, results: list[SandboxRow | TreesearchError]) -> list[SandboxRecord]:
        made = [result for result in results if isinstance(result, SandboxRow)]
        for failure in results:
            if isinstance(failure, TreesearchError):
                await asyncio.gather(*(self._vms.locked(each.id, lambda it: self._vms.delete(it.id)) for each in made))
                raise failure
        return [entry.record() for entry in made]

    async def waves(self, node: str, plan: SandboxSpec, count: int) -> list[SandboxRow | TreesearchError]:
        wave = asyncio.Semaphore(self._context.settings.max_forks)

        async def one() -> SandboxRow | TreesearchError:
            try:
                async with wave:
                    return await self._spawn(new_id(), node, plan)
            except TreesearchError as error:
                return error

        with self._context.holding(node):
            return await uncancellable(asyncio.gather(*(one() for _ in range(count))))

    async def _spawn(
        self, sandbox: str, node: str, plan: SandboxSpec, reboot_as: dict[str, int] | None = None
    ) -> SandboxRow:
        async with self._vms.lock(sandbox):
            await self._vms.spawn(sandbox, node, plan)
            if reboot_as is not None:
                try:
                    await self._vms.reboot(sandbox, **reboot_as)
                except BaseException:
                    await self._vms.delete(sandbox)
                    raise
            return self._records.entry(sandbox)
