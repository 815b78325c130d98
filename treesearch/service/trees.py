"""Opening, changing and reading trees."""

from collections.abc import Iterator

from treesearch.builds.manager import TemplateManagers
from treesearch.context import Context
from treesearch.errors import Conflict, InvalidRequest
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

    async def open(self, project: str, request: OpenTree) -> TreeRecord:
        """Make a tree, or open the one of that name."""
        self._context.require_networking(request.network)
        if (request.name or "").startswith(HIDDEN):
            raise InvalidRequest(f"names that start with {HIDDEN} are kept for builds; choose another")
        if request.name:
            await self._directory.fetch_named(project, request.name)
        async with self._lineage.writing():
            tree = self._trees.named(project, request.name) if request.name else None
            if tree is None:
                template = self._lineage.templates.get(request.template or "base", project)
                tree = self._trees.add(project, request.name, template)
                self._templates[project].eviction.mark_used(template.name)
            elif request.template not in (None, actual := self._trees.get(tree).template):
                raise Conflict(f"tree {request.name!r} exists, on template {actual!r}; choose another name")
            self._trees.update(tree, request)
            record = self._trees.get(tree)
        await self._barrier.wait(record.origin)
        return record

    async def update(self, tree: str, request: UpdateTree) -> TreeRecord:
        self._context.require_networking(request.network)
        async with self._lineage.writing():
            self._trees.update(tree := self._trees.resolve(tree), request, request.spend)
            return self._trees.get(tree)

    def nodes(self, tree: str, after: int, limit: int) -> tuple[list[NodeRecord], int | None]:
        return self._lineage.nodes.page(self._trees.resolve(tree), after, limit)

    async def events(self, tree: str, after: int, limit: int, wait: float) -> Iterator[Event]:
        return await self._lineage.events.after(self._trees.resolve(tree), after, limit, wait)

    def load_state(self, tree: str) -> TrainerState:
        return TrainerState(**self._trees.trainer_state(self._trees.resolve(tree)))

    async def save_state(self, tree: str, state: TrainerState) -> int:
        async with self._lineage.writing():
            return self._trees.swap_trainer_state(self._trees.resolve(tree), state.data, state.version)
