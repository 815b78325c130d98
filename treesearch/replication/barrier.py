"""Holding back the reply that names a node until the node can no longer be lost with a host."""

from treesearch.context import Context
from treesearch.replication.replicator import Replicator


class UploadBarrier:
    """Only a cluster needs one. A single server keeps its nodes' blobs beside their rows, so there nothing waits."""

    def __init__(self, context: Context, replicator: Replicator | None) -> None:
        self._nodes, self._seconds = context.lineage.nodes, context.settings.queue_seconds
        self._replicator = replicator if context.settings.ray else None
        self.enabled = self._replicator is not None

    async def wait(self, node: str, new_in: str | None = None) -> None:
        """Until the tree's log in the repository has the node. Raises `NodeLost` if it is too late.

        For a node that was just committed, `new_in` names its tree and so spares two queries.
        """
        if self._replicator:
            if new_in or not self._nodes.is_uploaded(node):
                await self._replicator.wait_for_entry(node, new_in or self._nodes.header(node).tree, self._seconds)
            if (header := self._nodes.header(node)).state == "lost":
                header.require_ready()
