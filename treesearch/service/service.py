"""One data directory, open."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, closing
from importlib.util import find_spec
from typing import TYPE_CHECKING, Self, cast

from treesearch.builds.builder import Builder
from treesearch.context import Context
from treesearch.errors import Conflict, InvalidRequest, NotFound
from treesearch.lineage import Lineage, compatibility
from treesearch.lineage.templates import HIDDEN
from treesearch.models.records import HostRecord, TreeRecord
from treesearch.models.requests import OpenTree, UpdateTree
from treesearch.replication.archives import Archives
from treesearch.replication.directory import TreeDirectory
from treesearch.replication.replicator import Replicator
from treesearch.replication.repository_client import RepositoryClient
from treesearch.sandboxes import SandboxManager
from treesearch.service.expand import Expander
from treesearch.service.prune import Pruner
from treesearch.service.scores import Scores
from treesearch.service.uploads import Uploads
from treesearch.settings import Settings
from treesearch.worker import Worker
from treesearch.worker.bootstrap import lock_folder
from treesearch.worker.error_mapping import translating
from treesearch.worker.host_store import repository

if TYPE_CHECKING:
    from treesearch.cluster import ClusterWorker

log = logging.getLogger(__name__)


class Service:
    def __init__(self, context: Context, remote: RepositoryClient | None) -> None:
        self.context, self.lineage = context, context.lineage
        self.expanding = Expander(context)
        upkeep = asyncio.Lock()  # Held by whatever deletes blobs, or must see that none is deleted.
        self.replication = Replicator(context, remote, upkeep) if remote else None
        if self.replication and context.settings.ray:
            context.await_upload = self.replication.wait
        self.catalog = TreeDirectory(context, remote, upkeep)
        self.pruning = Pruner(context, upkeep, self.replication)
        self.transfer = Archives(context, upkeep)
        self.sandboxes = SandboxManager(context, self.pruning)
        self.builder = Builder(context, self.pruning)
        self.scoring = Scores(context.lineage)
        self.uploads = Uploads(context.settings.data_dir / "uploads")

    @classmethod
    @asynccontextmanager
    async def open(cls, settings: Settings, with_vms: bool = True) -> AsyncIterator[Self]:
        """Without VMs it can still list, prune, collect and check."""
        async with AsyncExitStack() as stack:
            with translating():
                stack.enter_context(lock_folder(settings.data_dir))
                crashed = (settings.data_dir / "run").exists()
                lineage = Lineage(settings.data_dir / "lineage.db")
                stack.enter_context(closing(lineage.db))
                place = repository(settings)
                remote = (
                    RepositoryClient(place, lineage, settings.data_dir, settings.repository_single_writer)
                    if place
                    else None
                )
                worker = _cluster(settings, remote) if settings.ray and with_vms else Worker(settings)
            stack.push_async_callback(worker.stop)
            service = cls(Context(settings, lineage, worker), remote)
            stack.push_async_callback(service.context.background.drain, cancel=True)
            if with_vms:
                if settings.ray:  # Before the repository is touched: the one that it waits for may be its original.
                    await cast("ClusterWorker", worker).become_api_server()
                if service.replication:
                    await stack.enter_async_context(service.replication.running())
                elif lineage.db.value("select repository from identity"):
                    log.warning("This data directory had a repository. Without it, evicted layers are missing")
                await service._start()
                stack.push_async_callback(service.sandboxes.pause_all)
                if crashed:
                    service.context.background.start(service.pruning.collect_here())
            yield service

    async def open_tree(self, request: OpenTree) -> TreeRecord:
        self._check_network(request)
        trees = self.lineage.trees
        if (request.name or "").startswith(HIDDEN):
            raise InvalidRequest(f"names that start with {HIDDEN} are kept for builds; choose another")
        if request.name:
            await self.catalog.fetch_named(request.name)
        async with self.lineage.writing():
            tree = trees.named(request.name) if request.name else None
            if tree is None:
                tree = trees.add(request.name, template := self.lineage.templates.get(request.template or "base"))
                self.builder.eviction.used(template.name)
            elif request.template not in (None, actual := trees.get(tree).template):
                raise Conflict(f"tree {request.name!r} exists, on template {actual!r}; choose another name")
            trees.update(tree, request)
            record = trees.get(tree)
        await self.context.ensure_uploaded(record.origin)
        return record

    async def update_tree(self, name: str, request: UpdateTree) -> TreeRecord:
        self._check_network(request)
        trees = self.lineage.trees
        async with self.lineage.writing():
            trees.update(tree := trees.resolve(name), request, request.spend)
            return trees.get(tree)

    async def hosts(self) -> list[HostRecord]:
        return await self.context.worker.hosts(self.sandboxes.open_vms())

    async def host(self, id_or_name: str) -> HostRecord:
        hosts = await self.hosts()
        found = [host for host in hosts if id_or_name in (host.id, host.name)]
        found = [host for host in found if host.state != "down"] or found  # A machine that rejoins has a new id.
        if not found:
            raise NotFound(f"there is no host {id_or_name!r}; `treesearch hosts` lists them")
        if len(found) > 1:
            raise Conflict(f"{len(found)} hosts are named {id_or_name!r}; give the id of one")
        return found[0]

    async def drain(self, id_or_name: str, draining: bool) -> HostRecord:
        await self.context.worker.drain(host := (await self.host(id_or_name)).id, draining)
        return await self.host(host)

    def _check_network(self, request: OpenTree | UpdateTree) -> None:
        if request.network and not self.context.settings.network:
            raise InvalidRequest("this server has networking off; start it with TREESEARCH_NETWORK=true")

    async def _start(self) -> None:
        worker, templates = self.context.worker, self.lineage.templates
        base = templates.find("base")
        version = await worker.start(base.version if base else None, lambda: compatibility.stored(self.lineage.db))
        if base is None or base.version != version:
            capture = await worker.base()
            async with self.lineage.writing():
                templates.add("base", version, capture.manifest, capture.blobs, derived=False)
            await worker.release(capture.lease)
        await self.sandboxes.start()
        await worker.expect(templates.get("base").manifest)


def _cluster(settings: Settings, remote: RepositoryClient | None) -> Worker:
    if not remote:
        raise InvalidRequest("a cluster needs a repository that every host can reach; set TREESEARCH_REPOSITORY")
    if not find_spec("ray"):
        raise InvalidRequest("a cluster needs Ray; install treesearch with its `ray` extra")
    from treesearch.cluster import ClusterWorker

    return ClusterWorker(settings, remote)
