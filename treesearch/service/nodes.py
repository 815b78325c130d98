"""Looking at nodes. Nothing here makes or changes one."""

from functools import partial

from treesearch.context import Context
from treesearch.errors import Conflict
from treesearch.models.records import NodeRecord
from treesearch.replication.replicator import Replicator
from treesearch.service.diff import diff
from treesearch.service.grade import grade


class NodeService:
    def __init__(self, context: Context, replicator: Replicator | None) -> None:
        self._nodes, self._graph, self._replicator = context.lineage.nodes, context.lineage.graph, replicator
        self.get, self.children = self._nodes.get, self._nodes.children
        self.fork, self.diff, self.grade = context.fork, partial(diff, context), partial(grade, context)

    def path(self, node: str) -> list[NodeRecord]:
        """From the tree's origin down to the node."""
        return self._nodes.many(self._graph.path(self._nodes.header(node).id))

    async def wait_uploaded(self, node: str, seconds: float) -> NodeRecord:
        if not self._replicator:
            self._nodes.header(node)
            raise Conflict("this server has no repository; start it with TREESEARCH_REPOSITORY set")
        return await self._replicator.wait(node, seconds)
