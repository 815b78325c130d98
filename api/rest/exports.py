"""A tree as training data, as a graph or as a page."""

import json
import sqlite3
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack
from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from api.rest.common import JSON_LINES, Stream, TheService
from api.web import offline
from storage.concurrency import in_thread
from treesearch.errors import InvalidRequest
from treesearch.exports import Format, atif, graphs, training
from treesearch.lineage.named_score import use_score
from treesearch.lineage.outline import full_snapshot_bytes
from treesearch.lineage.tree_reader import TreeCopy, outcome_rewards, reading
from treesearch.models.fields import Finite, Name
from treesearch.models.records import TreeRecord

router = APIRouter(tags=["trees"])

_CHUNK = 256 << 10
_MEDIA_TYPES = {"graphml": "application/graphml+xml", "dot": "text/vnd.graphviz", "html": "text/html"}
_OPTION_OF = {"atif": "node", "preferences": "min_gap", "advantages": "group"}


class Export(BaseModel):
    model_config = ConfigDict(extra="forbid")

    format: Annotated[Format, BeforeValidator(str.lower)] = Format.jsonl
    node: str | None = Field(None, description="For atif: only the path to this node.")
    min_gap: Finite = Field(0, ge=0, description="For preferences: the least difference in mean reward.")
    group: list[str] = Field([], max_length=1000, description="For advantages: the other trees of the same task.")
    score: Name | None = Field(None, description="One of the nodes' `scores`, to use in place of the reward.")


@router.get("/trees/{id}/export")
async def export(service: TheService, id: str, request: Annotated[Export, Query()]) -> Stream:
    """The tree as it is at this moment, streamed."""
    for format, option in _OPTION_OF.items():
        if getattr(request, option) and request.format != format:
            raise InvalidRequest(f"{option} is an option of {format}, not of {request.format}")
    tree = service.lineage.trees.get(id)
    request.group = [*{*map(service.lineage.trees.resolve, request.group)} - {tree.id}]
    async with AsyncExitStack() as resources:
        db = resources.enter_context(reading(service.settings.data_dir))
        if request.score not in (None, "reward"):
            tree = await in_thread(use_score, db, str(request.score), tree, request.group)
        media_type = _MEDIA_TYPES.get(request.format, JSON_LINES)
        if request.format == "html":
            text = offline.page(db, tree, await full_snapshot_bytes(service, tree))
        else:
            text = _text(db, tree, request)
        return await Stream.begin(_chunks(text), resources, media_type)


def _text(db: sqlite3.Connection, tree: TreeRecord, request: Export) -> Iterator[str]:
    match request.format:
        case "graphml":
            yield from graphs.graphml(TreeCopy(db, tree))
        case "dot":
            yield from graphs.dot(TreeCopy(db, tree))
        case "jsonl":
            yield from _lines(training.nodes(TreeCopy(db, tree)))
        case "atif":
            yield from _lines(atif.trajectories(TreeCopy(db, tree), request.node))
        case "preferences":
            yield from _lines(training.preferences(TreeCopy(db, tree), request.min_gap))
        case "advantages":
            own = outcome_rewards(db, tree.id)
            others = [reward for other in request.group for reward in outcome_rewards(db, other)]
            yield from _lines(training.advantages(TreeCopy(db, tree), own, others))


def _lines(rows: Iterator[training.Row]) -> Iterator[str]:
    """In ASCII, since some readers break lines at Unicode's separators too."""
    return (f"{json.dumps(row, separators=(',', ':'))}\n" for row in rows)


async def _chunks(pieces: Iterator[str]) -> AsyncIterator[bytes]:
    def gather() -> bytes:
        chunk = bytearray()
        for piece in pieces:
            chunk += piece.encode()
            if len(chunk) >= _CHUNK:
                break
        return bytes(chunk)

    while chunk := await in_thread(gather):
        yield chunk
