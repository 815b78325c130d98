"""What a search has learned: scores, visits and links."""

from treesearch.errors import InvalidRequest
from treesearch.lineage import Lineage
from treesearch.models.records import NodeRecord
from treesearch.models.requests import Backup, Regrade, UpdateNode


class Scores:
    def __init__(self, lineage: Lineage) -> None:
        self._lineage, self._graph, self._nodes = lineage, lineage.graph, lineage.nodes
        self.end_lease = lineage.nodes.leases.end

    async def update(self, node: str, request: UpdateNode) -> NodeRecord:
        changes = request.model_dump(exclude_unset=True)
        if isinstance(request.terminal, bool):
            changes["terminal"] = "terminated" if request.terminal else None
        async with self._lineage.writing():
            header = self._nodes.header(node)
            if request.pinned:
                header.require_ready()
            self._nodes.update(header, changes)
            return self._nodes.get(node)

    def lease(self, node: str, seconds: float) -> str:
        project = self._lineage.projects.name_of_tree(self._nodes.header(node).tree)
        return self._nodes.leases.take(project, self._graph.path(node), seconds)

    async def backup(self, node: str, request: Backup) -> NodeRecord:
        """One visit, with its value, for the node and everything above it: all in one transaction, and once."""
        async with self._lineage.writing():
            header = self._nodes.header(node)
            if request.path and not (request.path[-1] == node and self._graph.is_path(request.path)):
                raise InvalidRequest(f"`path` must lead to node {node}, each step going to a child or along a link")
            self._lineage.scores.backup(header, request.path or self._graph.path(node), request)
            if request.lease:
                self.end_lease(self._lineage.projects.name_of_tree(header.tree), request.lease)
            return self._nodes.get(node)

    async def link(self, node: str, to: str) -> NodeRecord:
        async with self._lineage.writing():
            self._graph.link(self._nodes.header(node), self._nodes.header(to))
            return self._nodes.get(node)

    async def link_by_key(self, node: str, key: str) -> NodeRecord:
        """The first node to declare a key stands for that state. Later ones link to it."""
        async with self._lineage.writing():
            header = self._nodes.header(node)
            if (first := self._graph.claim_state_key(header, key)) != node:
                self._graph.link(header, self._nodes.header(first))
            return self._nodes.get(node)

    async def regrade(self, tree: str, request: Regrade) -> None:
        lineage, tree = self._lineage, self._lineage.trees.resolve(tree)
        plan = await lineage.read(lambda read: read.scores.plan_regrade(tree, request), lineage.bulk.is_large(tree))
        async with lineage.writing():
            lineage.scores.regrade(lineage.trees.resolve(tree), request, plan)
