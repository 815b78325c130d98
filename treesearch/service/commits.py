"""The commit point of a step. Children that are ready together share a transaction, and a sync of the database."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from storage.concurrency import Batcher, paced
from treesearch.lineage import Lineage
from treesearch.lineage.nodes import NewNode, NodeHeader
from treesearch.models.records import NodeRecord

_AT_ONCE = 64
"""A transaction holds up the event loop."""


@dataclass
class _PendingChild:
    parent: NodeHeader
    new: NewNode
    on_commit: Callable[[], object]
    result: NodeRecord | Exception | None = None


class ChildCommits:
    def __init__(self, lineage: Lineage) -> None:
        self._lineage, self._batcher = lineage, Batcher(self._commit, asyncio.Lock())

    async def add(self, parent: NodeHeader, new: NewNode, on_commit: Callable[[], object]) -> NodeRecord:
        """Returns once the child is durable. `on_commit` is called before any other task can see it."""
        await self._batcher.join(child := _PendingChild(parent, new, on_commit))
        if isinstance(child.result, Exception):
            raise child.result
        assert child.result
        return child.result

    async def _commit(self, children: list[_PendingChild]) -> None:
        async for at in paced(range(0, len(children), _AT_ONCE)):
            self._write(children[at : at + _AT_ONCE])
        await self._lineage.durable()

    def _write(self, children: list[_PendingChild]) -> None:
        nodes = self._lineage.nodes
        try:
            for child in children:
                nodes.header(child.parent.id).require_ready()
            with self._lineage.transaction():
                records = nodes.add_children([(child.parent, child.new) for child in children])
        except Exception as error:
            if len(children) == 1:
                children[0].result = error
            else:  # Only the one that is the cause may fail.
                for child in children:
                    self._write([child])
            return
        for child, record in zip(children, records, strict=True):
            child.result = record
            child.on_commit()
