"""The service's templates: making, listing and removing them."""

import asyncio
from collections.abc import Awaitable, Sequence
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from storage.concurrency import in_thread
from treesearch.builds import pull
from treesearch.builds.builtin import BuiltinTemplates
from treesearch.builds.eviction import CacheEviction
from treesearch.builds.finish import save_template
from treesearch.builds.forms import TemplateForms
from treesearch.builds.image_cache import ImageCache
from treesearch.builds.plan import Log, Stage
from treesearch.builds.session import BuildSession
from treesearch.builds.shared import SharedWork
from treesearch.builds.stages import Stages
from treesearch.collector import Collector
from treesearch.context import Context, outcome
from treesearch.errors import Conflict, NotFound, TreesearchError
from treesearch.lineage.listing import Listing
from treesearch.lineage.templates import BUILT_IN, HIDDEN, TemplateRow
from treesearch.models.projects import DEFAULT_PROJECT
from treesearch.models.templates import FromNode, Options, TemplateRecord
from treesearch.replication.barrier import UploadBarrier


class TemplateManagers(dict[str, "TemplateManager"]):
    """Each project's, by its name."""

    def __init__(self, context: Context, collector: Collector, barrier: UploadBarrier) -> None:
        shared = SharedWork(context)
        self.builtin = BuiltinTemplates(context, shared)
        self.forms = TemplateForms(context, shared, collector.lock)
        self._new = partial(TemplateManager, context, collector, barrier, shared)

    def __missing__(self, project: str) -> "TemplateManager":
        return self.setdefault(project, self._new(project))

    async def remove(self, project: str) -> None:
        """End its builds and empty its build cache, for a project that is being deleted."""
        while builds := self[project].builds:
            for build in builds:
                if not build.cancelling():
                    build.cancel()
            await asyncio.wait(builds)
        await self[project].prune()
        self[project].image_cache.remove()
        del self[project]


class TemplateManager:
    """One project's templates and build cache, along with the built-in templates."""

    def __init__(
        self, context: Context, collector: Collector, barrier: UploadBarrier, shared: SharedWork, project: str
    ) -> None:
        self._context, self._collector, self._barrier, self._shared = context, collector, barrier, shared
        self._lineage, self._templates, self.project = context.lineage, context.lineage.templates, project
        self.eviction = CacheEviction(context, collector, project)
        self.builds: set[asyncio.Task[TemplateRecord | TreesearchError]] = set()
        folder = context.settings.data_dir / "images"
        self.image_cache = ImageCache(folder if project == DEFAULT_PROJECT else folder.with_name(f"images-{project}"))

    def all(self) -> Listing[TemplateRecord]:
        return Listing(self.get, self._templates.names(self.project))

    def get(self, name: str) -> TemplateRecord:
        if name.startswith(HIDDEN):
            raise NotFound(f"there is no template {name!r}")
        return _record(self._templates.get(name, self.project))

    def require_free(self, name: str) -> None:
        _refuse_builtin(name)
        if self._lineage.sandboxes.snapshots.find(self.project, name):
            raise Conflict(f"{name!r} is the name of a snapshot; choose another")

    async def build(
        self,
        stages: Sequence[Stage],
        options: Options,
        log: Log,
        context: Path | None = None,
        metadata: dict[str, Any] | None = None,
    ) -> TemplateRecord:
        """Make the last stage the template `options.name`, in place of any that has the name.

            stage = Stage("base", [CopyStep(["app"], "/app"), Env({"PORT": "80"}), RunStep("make -C /app")])
            await templates.build([stage], Options(name="app", start="/app/serve"), print, context=folder_or_tar)

        `metadata` is kept for the caller. A failure raises a typed error, `BuildFailed` if a step is to blame. Then, as
        after a cancellation, the name means what it did, and the steps that were finished stay cached.
        """
        self.require_free(options.name)
        async with self.eviction.building(options.name) if options.cached else nullcontext():
            with ExitStack() as resources, pull.translating():
                session = BuildSession(
                    self._context, self._shared, self.project, self.image_cache, options, log, resources
                )
                state = await Stages(session, stages, context).build(len(stages) - 1)
                await save_template(session, state, metadata or {})
                return self.get(options.name)

    def in_background(self, build: Awaitable[TemplateRecord]) -> asyncio.Task[TemplateRecord | TreesearchError]:
        """Carry a build on beyond its request. A server that stops cancels it."""
        task = self._context.background.start(outcome(build, "a build"))
        self.builds.add(task)
        task.add_done_callback(self.builds.discard)
        return task

    async def alias(self, name: str, aliases: set[str], metadata: dict[str, Any]) -> None:
        """Give this version more names, under which it has more `metadata`."""
        async with self._lineage.writing():
            source = self._templates.get(name, self.project)
            known = source.metadata | {"metadata": source.metadata.get("metadata", {}) | metadata}
            for alias in aliases - {name}:
                self._templates.alias(source, alias, self.project, known)

    async def from_node(self, request: FromNode) -> TemplateRecord:
        """The node as it is, running processes included. It shares the node's layers, and outlives its tree."""
        await self._barrier.wait(request.node)
        self.require_free(request.name)
        async with self._lineage.writing():
            manifest = self._lineage.nodes.manifest(request.node)
            inherited = self._templates.of_tree(self._lineage.nodes.header(request.node).tree).metadata
            known = inherited | {"source": f"node {request.node}", "metadata": {}, "cached": False, "steps": []}
            known |= request.model_dump(include={"programs"}, exclude_none=True)
            self._templates.add(
                request.name, request.node, manifest, [], metadata=known, project=self.project, node=request.node
            )
            return self.get(request.name)

    async def delete(self, name: str) -> None:
        """Trees that began with it go on."""
        _refuse_builtin(name)
        steps = self._lineage.trees.named(self.project, HIDDEN + self.get(name).id)
        owner = self._templates.get(name, self.project).project
        if self.project not in (owner, DEFAULT_PROJECT):
            raise Conflict(f"{name!r} is built in and other projects use it, so only the server's key can remove it")
        async with self._lineage.deleting():
            self._templates.retire(name, owner)
        if steps:
            with suppress(Conflict, NotFound):  # A build is using them.
                await self._collector.delete_tree(steps)
        await self._collector.collect_here()

    async def prune(self) -> int:
        """Forget the cached steps, layers and forms, but for those in use. Returns the bytes freed."""
        freed = 0
        async with self._lineage.deleting():
            self._templates.drop_idle_forms(self.project)
            if self.project == DEFAULT_PROJECT:
                self._templates.drop_idle_forms(BUILT_IN)
        await in_thread(self.image_cache.clear)
        for tree in self._lineage.build_cache(self.project).trees():
            with suppress(Conflict, NotFound):
                freed += (await self._collector.delete_tree(tree)).bytes_freed
        return freed + await self._collector.collect_here()


def _refuse_builtin(name: str) -> None:
    if name in ("base", "scratch"):
        raise Conflict(f"{name!r} is built in, and can be neither replaced nor removed; choose another name")


def _record(template: TemplateRow) -> TemplateRecord:
    known = {"source": "built in"} | template.metadata | asdict(template.manifest.machine_config)
    return TemplateRecord(**known, id=template.id, name=template.name, created=template.created)
