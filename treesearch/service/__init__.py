"""What routes call. It joins the lineage, which records what exists, to the Worker, which runs VMs and holds blobs."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, closing
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Self

from treesearch.builds.manager import TemplateManagers
from treesearch.collector import Collector
from treesearch.context import Context
from treesearch.errors import InvalidRequest, NoSpace
from treesearch.exports.exporter import Exporter
from treesearch.lineage import Lineage
from treesearch.replication.archives import Archives
from treesearch.replication.barrier import UploadBarrier
from treesearch.replication.directory import TreeDirectory
from treesearch.replication.replicator import Replicator
from treesearch.replication.repository_client import RepositoryClient
from treesearch.sandboxes import SandboxManager
from treesearch.sandboxes.processes import SandboxProcesses
from treesearch.server_process import lock_folder
from treesearch.service.expand import Expander
from treesearch.service.health import problems
from treesearch.service.hosts import HostService
from treesearch.service.nodes import NodeService
from treesearch.service.projects import ProjectService
from treesearch.service.prune import Pruner
from treesearch.service.scores import Scores
from treesearch.service.trees import TreeService
from treesearch.service.uploads import Uploads
from treesearch.service.usage import UsageService
from treesearch.settings import Settings
from treesearch.worker import Worker
from treesearch.worker.error_mapping import translating
from treesearch.worker.host_store import HostStore, repository_of
from treesearch.worker.host_vms import HostVms

if TYPE_CHECKING:
    from treesearch.cluster.vms import ClusterVms

log = logging.getLogger(__name__)


class Service:
    """Routes call its parts, and leave `context` and `lineage` alone."""

    def __init__(self, context: Context, repository: RepositoryClient | None, cluster: "ClusterVms | None") -> None:
        self.context, self.lineage, self.settings = context, context.lineage, context.settings
        self.detached = context.detached
        deletion_lock = asyncio.Lock()  # Held by whatever deletes blobs, or must see that none is deleted.
        self.replicator = Replicator(context, repository, deletion_lock) if repository else None
        barrier = UploadBarrier(context, self.replicator)
        self.collector = Collector(context, deletion_lock, self.replicator)
        self.templates = TemplateManagers(context, self.collector, barrier)
        self.sandboxes = SandboxManager(context, self.collector, barrier, self.templates.forms)
        self.processes = SandboxProcesses(self.sandboxes)
        self.trees = TreeService(context, TreeDirectory(context, repository, deletion_lock), self.templates, barrier)
        self.nodes = NodeService(context, self.replicator)
        self.expander = Expander(context, barrier)
        self.pruner = Pruner(context, self.collector)
        self.scores = Scores(context.lineage)
        self.exports = Exporter(context)
        self.archives = Archives(context, deletion_lock, barrier)
        self.uploads = Uploads(context)
        self.projects = ProjectService(
            context, self.trees, self.sandboxes, self.templates, self.collector, self.uploads
        )
        self.usage = UsageService(context)
        self.hosts = HostService(context, self.sandboxes, cluster)
        self.problems = partial(problems, context, self.replicator)

    @classmethod
    @asynccontextmanager
    async def open(cls, settings: Settings, with_vms: bool = True) -> AsyncIterator[Self]:
        """Without VMs it can still list, prune, collect and check."""
        async with AsyncExitStack() as stack:
            with translating():
                stack.enter_context(lock_folder(settings.data_dir))
                crashed = (settings.data_dir / "run").exists()
                for image in filter(os.path.isfile, settings.data_dir.glob("run/*")):
                    image.unlink()  # The database may need the room.
                lineage = Lineage(settings.data_dir / "lineage.db")
                stack.enter_context(closing(lineage))
                stack.callback(lineage.keep_room)
                lineage.compactor.prepare()
                repository = RepositoryClient(found, lineage, settings) if (found := repository_of(settings)) else None
                cluster = _cluster(settings, repository) if settings.ray and with_vms else None
                vms = cluster or HostVms(settings, HostStore(settings, repository.claim_writer if repository else None))
                stack.push_async_callback(vms.stop)
                service = cls(Context(settings, lineage, Worker(vms, vms.blobs)), repository, cluster)
            stack.push_async_callback(service.context.background.drain, cancel=True)
            if with_vms:
                if cluster:  # Before the repository is touched: the one that it waits for may be its original.
                    await cluster.become_api_server()
                if service.replicator:
                    await stack.enter_async_context(service.replicator.running())
                elif lineage.replication.repository:
                    log.warning("This data directory had a repository. Without it, evicted layers are missing")
                await service._start()
                stack.push_async_callback(service.sandboxes.pause_all)
                stack.callback(service.uploads.clear)  # The sandboxes may need the room.
                stack.push_async_callback(service.detached.drain, cancel=True)
                if crashed:
                    service.context.background.start(service.collector.collect_here())
            yield service

    async def _start(self) -> None:
        worker, templates = self.context.worker, self.lineage.templates
        base = templates.find("base")
        version = await worker.vms.start(base.version if base else None, self.lineage.stored_snapshots)
        try:
            await self.templates.builtin.renew_base(version)
        except NoSpace as error:  # The server must start, for its user to prune.
            if not base:
                raise
            log.warning("The base template stays as it was until a later start: %s", error)
        await self.sandboxes.start()
        await worker.vms.expect(templates.get("base").manifest)


def _cluster(settings: Settings, repository: RepositoryClient | None) -> "ClusterVms":
    if not repository:
        raise InvalidRequest("a cluster needs a repository that every host can reach; set TREESEARCH_REPOSITORY")
    if not find_spec("ray"):
        raise InvalidRequest("a cluster needs Ray; install treesearch with its `ray` extra")
    from treesearch.cluster.vms import ClusterVms

    return ClusterVms(settings, repository.claim_writer)
