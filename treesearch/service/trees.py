"""Opening, changing and reading trees."""

import asyncio
import time
from collections.abc import Iterator

from pydantic_core import to_json

from treesearch.builds.manager import TemplateManagers
from treesearch.builds.plan import Log
from treesearch.context import Context, outcome
from treesearch.errors import Conflict, InvalidRequest, TreesearchError
from treesearch.lineage import Lineage
from treesearch.lineage.overview import row_of
from treesearch.lineage.projects import AccessScope
from treesearch.lineage.templates import HIDDEN
from treesearch.models.records import Event, NodeRecord, TreeRecord
from treesearch.models.requests import OpenTree, TrainerState, UpdateTree
from treesearch.replication.barrier import UploadBarrier
from treesearch.replication.directory import TreeDirectory


class TreeService:
    def __init__(
        self, context: Context, directory: TreeDirectory, templates: TemplateManagers, barrier: UploadBarrier
    ) -> None:
        self._barrier = barrier
        self._context, self._lineage, self._trees = context, context.lineage, context.lineage.trees
        self._directory, self._templates, self.get = directory, templates, self._trees.get
        self.all, self.resolve, self.end_waits = directory.trees, directory.resolve, context.lineage.events.wake_all

    async def open(self, project: str, request: OpenTree, on_log: Log | None = None) -> TreeRecord:
        """Make a tree, or open the one of that name. `on_log` hears of any work that its template needs first."""
        self._context.require_networking(request.network)
        if (request.name or "").startswith(HIDDEN):
            raise InvalidRequest(f"names that start with {HIDDEN} are kept for builds; choose another")
        if request.name:
            await self._directory.fetch_named(project, request.name)
        record = None
        while not record:
            if not (request.name and self._trees.named(project, request.name)):
                name = request.template or "base"
                await self._templates.forms.prepare(project, name, request.runtime, on_log)
            async with self._lineage.writing():
                record = self._open(project, request)
        await self._barrier.wait(record.origin)
        return record

    def open_in_background(
        self, project: str, request: OpenTree, on_log: Log
    ) -> asyncio.Task[TreeRecord | TreesearchError]:
        return self._context.background.start(outcome(self.open(project, request, on_log), "opening a tree"))

    def _open(self, project: str, request: OpenTree) -> TreeRecord | None:
        """None if its template has changed since it was prepared."""
        if tree := request.name and self._trees.named(project, request.name):
            found = self._trees.get(tree)
            for what, actual in (("template", found.template), ("runtime", found.runtime)):
                if getattr(request, what) not in (None, actual):
                    raise Conflict(f"tree {request.name!r} exists, on {what} {actual!r}; choose another name")
        else:
            template = self._lineage.templates.get(request.template or "base", project)
            if not (form := self._templates.forms.find(template, request.runtime)):
                return None
            tree = self._trees.add(project, request.name, form)
            self._templates[project].eviction.mark_used(template.name)
        self._trees.update(tree, request)
        return self._trees.get(tree)

    async def update(self, tree: str, request: UpdateTree) -> TreeRecord:
        self._context.require_networking(request.network)
        async with self._lineage.writing():
            self._trees.update(tree := self._trees.resolve(tree), request, request.spend)
            return self._trees.get(tree)

    async def overview(self, scope: AccessScope, run: str | None, after: float) -> bytes:
        """JSON: the `time`, the `count` of trees here, and the `rows` of those that have changed since `after`.

        With an `after` of 0 it has the repository's too. Beside one run, it has the names of all `runs`.
        """
        stored = [] if after else await self._directory.only_in_repository(scope.project)

        def read(lineage: Lineage) -> bytes:
            now = time.time()
            count, rows = lineage.overview.changed(scope, run, after)
            wanted = (it for it in stored if run in (None, it.metadata.get("run"), it.metadata.get("not_started")))
            rows += (row_of(tree) | {"elsewhere": True} for tree in wanted if scope.lists(tree))
            if scope.tree:  # One tree would pass for its whole run.
                rows = [row | {"run": None} for row in rows]
            head = {"time": now, "count": count, "runs": lineage.overview.run_names(scope) if run else None}
            return b'%s,"rows":[%s]}' % (to_json(head)[:-1], b",".join(map(to_json, rows)))

        return await self._lineage.read(read)

    def nodes(self, tree: str, after: int, limit: int) -> tuple[list[NodeRecord], int | None]:
        return self._lineage.nodes.page(self._trees.resolve(tree), after, limit)

    async def events(self, tree: str, after: int, limit: int, wait: float) -> Iterator[Event]:
        return await self._lineage.events.after(self._trees.resolve(tree), after, limit, wait)

    def load_state(self, tree: str) -> TrainerState:
        return TrainerState(**self._trees.trainer_state(self._trees.resolve(tree)))

    async def save_state(self, tree: str, state: TrainerState) -> int:
        async with self._lineage.writing():
            return self._trees.swap_trainer_state(self._trees.resolve(tree), state.data, state.version)
