"""Making and removing projects and their keys, and telling what a caller may reach."""

from contextlib import suppress

from storage.concurrency import Interruptible
from treesearch.builds.manager import TemplateManagers
from treesearch.collector import Collector
from treesearch.context import Context
from treesearch.errors import Conflict, NotFound, Unauthorized
from treesearch.lineage.projects import AccessScope, new_key
from treesearch.models.projects import DEFAULT_PROJECT, KeyRecord, NewKey, NewProject, ProjectRecord, Quotas
from treesearch.sandboxes import SandboxManager
from treesearch.service.trees import TreeService
from treesearch.service.uploads import Uploads

__all__ = ["AccessScope", "ProjectService", "new_key"]


class ProjectService:
    def __init__(
        self,
        context: Context,
        trees: TreeService,
        sandboxes: SandboxManager,
        templates: TemplateManagers,
        collector: Collector,
        uploads: Uploads,
    ) -> None:
        self._lineage, self._table, self._keys = context.lineage, context.lineage.projects, context.lineage.keys
        self._trees, self._sandboxes, self._templates, self._collector = trees, sandboxes, templates, collector
        self._uploads = uploads
        self.requests = Interruptible()
        """By the id of their key, those that are under way. They end when it is revoked."""
        self.get, self.all, self.node_ids = self._table.get, self._table.all, self._table.node_ids
        self.require_node, self.require_sandbox = self._table.require_node, self._table.require_sandbox
        self.find_key, self.matching_key = self._keys.find, self._keys.matching

    async def resolve_tree(self, scope: AccessScope, id_or_name: str) -> str:
        """The id of a tree in the scope, which is fetched if only the repository has it."""
        if not self._table.covers(scope, tree := await self._trees.resolve(scope.project, id_or_name)):
            raise NotFound(f"there is no tree {id_or_name!r}")
        return tree

    async def create(self, project: NewProject) -> ProjectRecord:
        async with self._lineage.writing():
            self._table.add(project)
            return self.get(project.name)

    async def update(self, name: str, quotas: Quotas) -> ProjectRecord:
        async with self._lineage.writing():
            self._table.update(name, quotas)
            return self.get(name)

    async def delete(self, name: str, force: bool) -> None:
        """With `force`, along with all that it holds. If that is cut short, the same call goes on with the rest."""
        if self.get(name).name == DEFAULT_PROJECT:
            raise Conflict("the default project is that of the server's own key, and cannot be deleted")
        templates = [each for each in self._lineage.templates.current() if each.project == name]
        if (await self._trees.all(name, complete=True) or templates) and not force:
            raise Conflict(f"project {name!r} has trees or templates; delete those, or force its deletion")
        await self._revoke(name, [key.id for key in self._keys.all(name)])  # First, so that nothing more is added.
        await self._templates.remove(name)
        self._uploads.remove(name)
        if force:
            await self._empty(name)
        async with self._lineage.writing():
            self._table.delete(name)
        await self._collector.collect_here()

    async def _empty(self, name: str) -> None:
        for sandbox in self._sandboxes.of_project(name):
            with suppress(NotFound):
                await self._sandboxes.delete(sandbox.id)
        for tree in await self._trees.all(name, complete=True):
            with suppress(NotFound):  # It went with its sandbox.
                await self._collector.delete_tree(await self._trees.resolve(name, tree.id))

    def keys(self, project: str) -> list[KeyRecord]:
        return self._keys.all(self.get(project).name)

    async def create_key(self, project: str, request: NewKey) -> KeyRecord:
        async with self._lineage.writing():
            return self._keys.add(self.get(project).name, request)

    async def revoke_key(self, project: str, id: str) -> None:
        await self._revoke(self.get(project).name, [id])

    async def _revoke(self, project: str, ids: list[str]) -> None:
        async with self._lineage.deleting():
            for id in ids:
                self._keys.delete(project, id)
        self.requests.interrupt(ids, Unauthorized("the key was revoked while this request was under way"))
