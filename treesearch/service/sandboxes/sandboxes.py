"""The verbs on sandboxes."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from treesearch.actions import Action, Observation
from treesearch.errors import Conflict, GuestDied, InvalidRequest
from treesearch.lineage.database import new_id
from treesearch.lineage.sandboxes import Entry, Plan, after
from treesearch.records import NodeRecord, SandboxRecord
from treesearch.service.context import Context, Guest
from treesearch.service.sandboxes.vms import Live, Vms
from vmm.tasks import finish

T = TypeVar("T")


@dataclass(frozen=True)
class Access:
    """What traffic to a sandbox must show, and the variables that its commands get."""

    token: str | None
    traffic_token: str | None
    env: dict[str, str]


class Sandboxes:
    """Changes of state take the sandbox's lock and run to their end even if the caller goes away."""

    def __init__(self, context: Context, pruning: Any = None) -> None:
        self._context, self._lineage, self._worker = context, context.lineage, context.worker
        self._records = context.lineage.sandboxes
        self._vms = Vms(context)

    async def start(self) -> None:
        async with self._lineage.writing():
            self._records.recover()

    def access(self, sandbox: str) -> Access:
        return _access(self._records.entry(sandbox))

    def all_access(self) -> dict[str, Access]:
        return {entry.id: _access(entry) for entry in self._records.entries()}

    async def create(self, plan: Plan) -> Entry:
        async with self._lineage.writing():
            tree = self._lineage.trees.add(None, self._lineage.templates.get(plan.source))
        return await finish(self._spawn(self._lineage.trees.get(tree).root, plan))

    async def branch(self, node: str, count: int) -> list[SandboxRecord]:
        """All of them, or none."""
        self._context.require_forks(count)

        async def branch() -> list[SandboxRecord]:
            spawns = [self._spawn(node, Plan(source=node)) for _ in range(count)]
            results = await asyncio.gather(*spawns, return_exceptions=True)
            made = [result for result in results if isinstance(result, Entry)]
            for failure in results:
                if isinstance(failure, BaseException):
                    await asyncio.gather(*(self.delete(entry.id) for entry in made))
                    raise failure
            return [entry.record() for entry in made]

        return await finish(branch())

    @asynccontextmanager
    async def guest(self, sandbox: str, wake: bool = True) -> AsyncIterator[Guest]:
        """The sandbox's VM. Work in it carries on through a checkpoint, but not through a rollback or a pause.

        Without `wake`, a paused sandbox resumes only if it allows that. It is not idle while the block is open.
        """

        async def enter(entry: Entry) -> Live:
            if entry.resting and not wake and (entry.reboot or not entry.options.auto_resume):
                raise Conflict(f"sandbox {sandbox} is paused; connect to it to resume it")
            return await self._vms.running(sandbox)

        live = await self._locked(sandbox, enter)
        live.users += 1
        try:
            yield Guest(self._worker, live.vm)
        except GuestDied as error:
            async with self._vms.lock(sandbox):
                if self._vms.live.get(sandbox) is not live:
                    raise Conflict(f"sandbox {sandbox} was rolled back, paused or deleted meanwhile") from error
            raise GuestDied(f"{error}; roll the sandbox back or delete it") from error
        finally:
            live.users, live.used = live.users - 1, time.monotonic()

    async def run(self, sandbox: str, action: Action) -> Observation:
        async with self.guest(sandbox) as guest:
            observation = await guest.run(action)
        if (live := self._vms.live.get(sandbox)) and live.vm == guest.vm:
            live.actions.append(action.essence())
            live.observation = observation
        return observation

    async def checkpoint(self, sandbox: str) -> NodeRecord:
        async def checkpoint(_: Entry) -> NodeRecord:
            node = await self._vms.record(sandbox, await self._vms.running(sandbox), transient=False)
            return self._lineage.nodes.get(node)

        return await self._locked(sandbox, checkpoint)

    async def rollback(self, sandbox: str, node: str) -> SandboxRecord:
        async def rollback(entry: Entry) -> SandboxRecord:
            if self._lineage.nodes.place(node).tree != entry.tree:
                raise InvalidRequest(f"node {node} is in another tree than sandbox {sandbox}; branch it instead")
            with self._context.holding(node):
                await self._worker.require(list(self._lineage.blobs.of([node])))
                await self._vms.move(entry, node, recovered=False, reboot=False)
            return self._records.get(sandbox)

        return await self._locked(sandbox, rollback)

    async def pause(self, sandbox: str, reboot: bool = False) -> SandboxRecord:
        """Capture it as a node and end its VM."""

        async def pause(entry: Entry) -> SandboxRecord:
            expires = after(entry.options.retention)
            await self._vms.suspend(sandbox, dormant=False, reboot=reboot, expires=expires, since=time.time())
            return self._records.get(sandbox)

        return await self._locked(sandbox, pause)

    async def resume(self, sandbox: str) -> SandboxRecord:
        await self._locked(sandbox, lambda _: self._vms.running(sandbox))
        return self._records.get(sandbox)

    async def delete(self, sandbox: str) -> None:
        async def delete(_: Entry) -> None:
            async with self._lineage.writing():
                self._records.delete(sandbox)
            await self._vms.end(sandbox)

        await self._locked(sandbox, delete)

    async def pause_all(self) -> None:
        pauses = [
            self._locked(each, lambda entry: self._vms.suspend(entry.id, dormant=True)) for each in self._vms.live
        ]
        await asyncio.gather(*pauses, return_exceptions=True)

    async def _spawn(self, node: str, plan: Plan) -> Entry:
        async with self._vms.lock(sandbox := new_id()):
            await self._vms.spawn(sandbox, node, plan)
            return self._records.entry(sandbox)

    async def _locked(self, sandbox: str, work: Callable[[Entry], Awaitable[T]]) -> T:
        async def locked() -> T:
            async with self._vms.lock(sandbox):
                return await work(self._records.entry(sandbox))

        return await finish(locked())


def _access(entry: Entry) -> Access:
    return Access(entry.token, entry.traffic_token, entry.options.env)
