"""The machines that run VMs: this one, or a cluster's."""

from typing import TYPE_CHECKING

from treesearch.context import Context
from treesearch.errors import Conflict, InvalidRequest, NotFound
from treesearch.models.records import HostRecord
from treesearch.sandboxes import SandboxManager

if TYPE_CHECKING:
    from treesearch.cluster.vms import ClusterVms


class HostService:
    def __init__(self, context: Context, sandboxes: SandboxManager, cluster: "ClusterVms | None") -> None:
        self._worker, self._sandboxes, self._cluster = context.worker, sandboxes, cluster
        self.status = context.worker.status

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
        host = (await self.get(id_or_name)).id
        if not self._cluster:
            raise InvalidRequest("only a cluster's hosts can be drained; this server was started without --ray")
        await self._cluster.drain(host, draining)
        return await self.get(host)
