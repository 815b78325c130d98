"""The machines that run VMs: this one, or a cluster's."""

from typing import cast

from treesearch.context import Context
from treesearch.errors import Conflict, NotFound
from treesearch.models.records import HostRecord, HostStatus
from treesearch.sandboxes import SandboxManager
from treesearch.worker.host_vms import HostVms


class HostService:
    def __init__(self, context: Context, sandboxes: SandboxManager) -> None:
        self._worker, self._sandboxes = context.worker, sandboxes

    async def status(self) -> HostStatus:
        """Of all hosts together."""
        return await self._worker.status()

    async def all(self) -> list[HostRecord]:
        return await self._worker.vms.hosts(self._sandboxes.open_vms())

    async def get(self, id_or_name: str) -> HostRecord:
        found = [host for host in await self.all() if id_or_name in (host.id, host.name)]
        found = [host for host in found if host.state != "down"] or found  # A machine that rejoins has a new id.
        if not found:
            raise NotFound(f"there is no host {id_or_name!r}; `treesearch hosts` lists them")
        if len(found) > 1:
            raise Conflict(f"{len(found)} hosts are named {id_or_name!r}; give the id of one")
        return found[0]

    async def drain(self, id_or_name: str, draining: bool) -> HostRecord:
        await cast(HostVms, self._worker.vms).drain(host := (await self.get(id_or_name)).id, draining)
        return await self.get(host)
