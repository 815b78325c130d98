"""Saving every sandbox as the server stops, even on a full disk, and telling of each that cannot be saved."""

import asyncio
import logging
from contextlib import suppress

from treesearch.context import Context
from treesearch.errors import GuestDied, NoSpace, NotFound, TreesearchError
from treesearch.sandboxes.runtime import SandboxRuntime, locked
from treesearch.sandboxes.state import Sandbox, State

log = logging.getLogger(__name__)


class SandboxSaver:
    def __init__(self, context: Context, runtime: SandboxRuntime) -> None:
        self._context, self._runtime = context, runtime
        self._unsaved: dict[str, Exception] = {}

    async def save_all(self) -> None:
        """Raises if any work is lost. That of a guest which had died was lost already, so it is only logged."""
        await asyncio.gather(*(self._save(each.id) for each in self._runtime.admission.running), return_exceptions=True)
        lost = []
        while self._unsaved:
            before = len(self._unsaved)
            # One at a time, since each that ends leaves its scratch and its image to the next.
            for id in [id for id, error in self._unsaved.items() if isinstance(error, NoSpace)]:
                self._context.lineage.make_room(always=True)
                with suppress(TreesearchError):
                    await self._context.worker.vms.make_room()
                del self._unsaved[id]
                with suppress(NotFound):
                    await self._save(id)
            if len(self._unsaved) == before:
                id = min(self._unsaved, key=lambda id: isinstance(self._unsaved[id], NoSpace))
                if vm := self._runtime.vm_of(id):
                    with suppress(TreesearchError):  # First, since the log may be on the same disk.
                        await self._context.worker.vms.close(vm.id)
                log.error("Sandbox %s has lost its work since its last node: %s", id, error := self._unsaved.pop(id))
                lost += [] if isinstance(error, GuestDied) else [id]
        if lost:
            raise TreesearchError(f"these sandboxes could not be saved, and are at their last nodes: {', '.join(lost)}")

    @locked
    async def _save(self, sandbox: Sandbox) -> None:
        try:
            if sandbox.vm:
                await self._runtime.suspend(sandbox, State.EVICTED)
        except Exception as error:
            if sandbox.vm:
                self._unsaved[sandbox.id] = error
            else:
                log.warning("Sandbox %s is saved, but not yet in the repository: %s", sandbox.id, error)
