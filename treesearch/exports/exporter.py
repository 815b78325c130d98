"""Reading a whole tree, for an export or for the browser. The work is done in threads."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from storage.concurrency import in_thread
from treesearch.context import Context
from treesearch.errors import InvalidRequest, TreesearchError
from treesearch.exports import Format, atif, graphs, json_lines, page_data, page_search, training
from treesearch.lineage.outline import outline
from treesearch.lineage.tree_reader import TreeCopy, TreeReader
from treesearch.models.fields import Finite, Name
from treesearch.models.records import TreeRecord

_OPTION_OF = {"preferences": "min_gap", "advantages": "group"}


class Export(BaseModel):
    model_config = ConfigDict(extra="forbid")

    format: Annotated[Format, BeforeValidator(str.lower)] = Format.jsonl
    node: str | None = Field(None, description="Only the path to this node. Not for preferences or advantages.")
    min_gap: Finite = Field(0, ge=0, description="For preferences: the least difference in mean reward.")
    group: list[str] = Field([], max_length=1000, description="For advantages: the other trees of the same task.")
    score: Name | None = Field(None, description="One of the nodes' `scores`, to use in place of the reward.")


class Exporter:
    def __init__(self, context: Context) -> None:
        self._lineage, self._blobs = context.lineage, context.worker.blobs

    @asynccontextmanager
    async def open(self, name: str, request: Export) -> AsyncIterator[Iterator[str]]:
        """Pieces of text, to be drawn in a thread. For html they are the tree's data, without the page around it."""
        for format, option in _OPTION_OF.items():
            if getattr(request, option) and request.format != format:
                raise InvalidRequest(f"{option} is an option of {format}, not of {request.format}")
        if request.node and request.format in _OPTION_OF:
            raise InvalidRequest(f"{request.format} compare branches, and a path has none; leave out node")
        score = None if request.score == "reward" else request.score
        tree = self._lineage.trees.get(name)
        group = [*{*map(self._lineage.trees.resolve, request.group)} - {tree.id}]
        with TreeReader.open(self._lineage.path, tree) as reader:
            if request.node or score:
                await in_thread(reader.choose, request.node, score, group)
            if request.format == "html":
                yield await in_thread(page_data.elements, reader, await self._full_snapshot_bytes(tree))
            else:
                yield await in_thread(_text, reader, request, group)

    async def outline(self, name: str, after: int | None) -> bytes:
        tree = self._lineage.trees.get(name)
        full_snapshot = await self._full_snapshot_bytes(tree) if after is None else None
        with TreeReader.open(self._lineage.path, tree) as reader:
            return await in_thread(lambda: outline(reader, full_snapshot, after).encode())

    async def matches(self, name: str, text: str) -> list[str]:
        with TreeReader.open(self._lineage.path, self._lineage.trees.get(name)) as reader:
            task = asyncio.current_task()
            assert task
            return await in_thread(page_search.matches, reader, text, lambda: not task.cancelling())

    async def _full_snapshot_bytes(self, tree: TreeRecord) -> int | None:
        """The least that a snapshot without deltas takes: the memory that the root has in use, and no disk."""
        try:
            return await self._blobs.memory_in_use(self._lineage.nodes.manifests([tree.origin])[tree.origin])
        except TreesearchError:  # A damaged tree can still be looked at.
            return None


def _text(reader: TreeReader, request: Export, group: list[str]) -> Iterator[str]:
    match request.format:
        case "graphml":
            return graphs.graphml(TreeCopy(reader))
        case "dot":
            return graphs.dot(TreeCopy(reader))
        case "atif":
            rows = atif.trajectories(TreeCopy(reader))
        case "preferences":
            rows = training.preferences(TreeCopy(reader), request.min_gap)
        case "advantages":
            own = reader.outcome_rewards(reader.tree.id)
            others = [reward for other in group for reward in reader.outcome_rewards(other)]
            rows = training.advantages(TreeCopy(reader), own, others)
        case _:
            rows = training.nodes(TreeCopy(reader))
    return json_lines.lines(rows)
