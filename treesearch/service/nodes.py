"""Looking at nodes. Nothing here makes or changes one."""

from collections.abc import Iterator
from functools import partial

from tenacity import retry, retry_if_exception_type, stop_after_attempt

from treesearch.context import Context
from treesearch.errors import Conflict, HostLost
from treesearch.models.records import NodeRecord
from treesearch.replication.replicator import Replicator
from treesearch.service.diff import diff
from treesearch.service.grade import grade

# For work that changes nothing before its end, so that another host can start over if the first dies.
_retry_on_host_loss = retry(retry=retry_if_exception_type(HostLost), stop=stop_after_attempt(2), reraise=True)


class NodeService:
    def __init__(self, context: Context, replicator: Replicator | None) -> None:
        self._nodes, self._graph, self._replicator = context.lineage.nodes, context.lineage.graph, replicator
        self.get, self.children, self.fork = self._nodes.get, self._nodes.children, context.fork
        self._context, self.slots = context, context.slots
        self.diff = partial(_retry_on_host_loss(diff), context)
        self.grade = partial(_retry_on_host_loss(grade), context)

    def path(self, node: str, last: int = 0, requests: bool = True) -> Iterator[NodeRecord]:
        """Down to the node: all from the origin, or the `last` few. Each is read as it is drawn."""
        ids = self._graph.path(self._nodes.header(node).id)[-last:]
        return map(partial(self._nodes.get, with_request=requests), ids)

    def must_wait(self, node: str) -> bool:
        """Whether a fork of it would have to queue."""
        return not self._context.queue.is_spare(self._context.ticket(self._nodes.header(node).tree))

    async def hash_files(self, node: str, paths: list[str]) -> str:
        async with self.fork(node) as guest:
            return await guest.files.hash(paths)

    async def wait_uploaded(self, node: str, seconds: float) -> NodeRecord:
        if not self._replicator:
            self._nodes.header(node)
            raise Conflict("this server has no repository; start it with TREESEARCH_REPOSITORY set")
        return await self._replicator.wait(node, seconds)
