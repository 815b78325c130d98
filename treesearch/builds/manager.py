"""The service's templates: making, listing and removing them."""

import posixpath
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from storage.concurrency import in_thread, uncancellable
from storage.oci.tars import rooted
from treesearch.builds import pull
from treesearch.builds.eviction import Eviction
from treesearch.builds.plan import Log, Stage
from treesearch.builds.session import BuildSession
from treesearch.builds.stages import Stages, StageState, enter
from treesearch.builds.startup import Startup
from treesearch.builds.step_cache import StepCache, digest
from treesearch.collector import Collector
from treesearch.context import Context
from treesearch.errors import Conflict, NotFound
from treesearch.lineage.templates import HIDDEN, TemplateRow
from treesearch.models.actions import Run
from treesearch.models.templates import FromNode, Options, TemplateRecord
from treesearch.replication.barrier import UploadBarrier

# Every fork then finds these programs in its page cache. An image may have none of them.
_WARM_UP = Run(run="ls / | cat; bash -c true; python3 -IBc 'import json, os, re'", cwd="/")


class Builder:
    def __init__(self, context: Context, collector: Collector, barrier: UploadBarrier) -> None:
        self._barrier = barrier
        self._context, self._collector = context, collector
        self._lineage, self._templates = context.lineage, context.lineage.templates
        self._cache = StepCache(context)
        self.eviction = Eviction(context, collector)

    def all(self) -> list[TemplateRecord]:
        return [_record(template) for template in self._templates.listed()]

    def get(self, name: str) -> TemplateRecord:
        if name.startswith(HIDDEN):
            raise NotFound(f"there is no template {name!r}")
        return _record(self._templates.get(name))

    async def build(
        self,
        stages: Sequence[Stage],
        options: Options,
        log: Log,
        context: Path | None = None,
        metadata: dict[str, Any] | None = None,
    ) -> TemplateRecord:
        """Make the last stage the template `options.name`, in place of any that has the name.

            stage = Stage("base", [Copy(["app"], "/app"), Env({"PORT": "80"}), Run("make -C /app")])
            await builder.build([stage], Options(name="app", start="/app/serve"), print, context=folder_or_tar)

        `metadata` is kept for the caller. A failure raises a typed error, `BuildFailed` if a step is to blame. Then, as
        after a cancellation, the name means what it did, and the steps that were finished stay cached.
        """
        self._require_unclaimed(options.name)
        async with self.eviction.admitting(options.name) if options.cached else nullcontext():
            with ExitStack() as resources, pull.translating():
                session = BuildSession(self._context, self._cache, options, log, resources)
                state = await Stages(session, stages, context).build(len(stages) - 1)
                return await self._finish(session, state, metadata or {})

    async def from_node(self, request: FromNode, metadata: dict[str, Any] | None = None) -> TemplateRecord:
        """The node as it is, running processes included. It shares the node's layers, and outlives its tree."""
        await self._barrier.wait(request.node)
        self._require_unclaimed(request.name)
        async with self._lineage.writing():
            manifest = self._lineage.nodes.manifest(request.node)
            inherited = self._templates.under(self._lineage.nodes.header(request.node).tree).metadata
            known = inherited | {
                "source": f"node {request.node}",
                "metadata": metadata or {},
                "cached": False,
                "steps": [],
            }
            known |= request.model_dump(include={"programs"}, exclude_none=True)
            self._templates.add(request.name, request.node, manifest, [], metadata=known)
            return self.get(request.name)

    async def delete(self, name: str) -> None:
        """Trees that began with it go on."""
        _require_free(name)
        steps = self._lineage.trees.named(HIDDEN + self.get(name).id)
        async with self._lineage.writing():
            self._templates.retire(name)
        if steps:
            with suppress(Conflict, NotFound):  # A build is using them.
                await self._collector.delete_tree(steps)
        await self._collector.collect_here()

    async def prune(self) -> int:
        """Forget the cached steps and layers, but for those of running builds. Returns the bytes freed."""
        freed = 0
        await in_thread(self._cache.images.clear)
        for tree in self._cache.trees():
            with suppress(Conflict, NotFound):
                freed += (await self._collector.delete_tree(tree)).bytes_freed
        return freed + await self._collector.collect_here()

    def _require_unclaimed(self, name: str) -> None:
        _require_free(name)
        if self._lineage.sandboxes.snapshots.find(name):
            raise Conflict(f"{name!r} is the name of a snapshot; choose another")

    async def _finish(self, session: BuildSession, state: StageState, metadata: dict[str, Any]) -> TemplateRecord:
        options, config = session.options, state.config
        config.env = config.env | options.env
        if options.workdir:
            config.workdir = rooted(posixpath.join(config.workdir or "/", options.workdir))
        chosen = Startup(options.start, options.ready, options.command)
        startup = chosen if chosen != Startup() else state.startup
        known = config.model_dump() | {"source": state.source, "start": startup.line(config), "ready": startup.ready}
        known |= {"metadata": metadata, "programs": options.programs}
        known |= {name: value for name, value in (("command", startup.command), ("cached", options.cached)) if value}
        known |= options.model_dump(include={"user", "folders"}, exclude_defaults=True)
        version = digest(state.node, (await session.bare(state.machine_config)).state, known)
        async with session.turn(options.name, version):
            if not options.no_cache and (found := self._templates.find(options.name)) and found.version == version:
                session.log(f"{options.name} is up to date")
                return _record(found)
            async with session.guest(state.node, state.machine_config, online=startup != Startup()) as guest:
                await enter(guest, config)
                await guest.call("configure", env=config.env, cwd=config.workdir, user=config.user)
                for folder in map(rooted, options.folders):
                    await guest.call("unpack", changes=[["parents", folder, 0, 0]])
                    await guest.call("place", path=folder.encode(), mode=0o777, owner=0, group=0)
                await startup.run(guest, config, options.ready_timeout, session.log)
                if options.user:
                    await guest.call("account", user=options.user)  # An unknown one fails the build.
                    await guest.call("configure", env=config.env, cwd=config.workdir, user=options.user)
                session.log(f"Saving {options.name}")
                await guest.run(_WARM_UP)
                await self._context.worker.vms.settle(guest.vm)
                await uncancellable(self._save(guest.vm, options.name, version, known | {"steps": session.steps}))
            return self.get(options.name)

    async def _save(self, vm: str, name: str, version: str, known: dict[str, Any]) -> None:
        capture = await self._context.worker.vms.capture(vm, resume=False)
        await self._cache.commit(
            capture, lambda: self._templates.add(name, version, capture.manifest, capture.blobs, True, known)
        )


def _require_free(name: str) -> None:
    if name in ("base", "scratch"):
        raise Conflict(f"{name!r} is built in, and can be neither replaced nor removed; choose another name")


def _record(template: TemplateRow) -> TemplateRecord:
    known = {"source": "built in"} | template.metadata | asdict(template.manifest.machine_config)
    return TemplateRecord(**known, id=template.id, name=template.name, created=template.created)
