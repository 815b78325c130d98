"""A tree, as a client holds it."""

import base64
from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import aclosing
from typing import Any, Self

from pydantic import Field

from treesearch.errors import InvalidRequest, TreesearchError
from treesearch.local_files import Destination
from treesearch.models.records import Event, Pruned, TreeRecord
from treesearch.models.requests import MAX_BATCH
from treesearch.sdk.handle import ActionLike, Handle, as_action, given, id_of
from treesearch.sdk.node import Node, result_of
from treesearch.sdk.operations import operation, streaming
from treesearch.sdk.regrade import Regraded, regrade
from treesearch.sdk.scores import Scorer
from treesearch.sdk.transport import Transport, fitting, segment


class Tree(Handle, TreeRecord):
    """One named search."""

    _route = "/v1/trees"
    root: Node = Field(description="Where searches start: the node `origin`, until a re-rooting.")  # type: ignore[assignment]

    @classmethod
    def _bind(cls, transport: Transport, record: dict[str, Any]) -> Self:
        root = Node._bind(transport, record.get("root_node") or record["root"])
        return super()._bind(transport, record | {"root": root})

    @operation
    async def refresh(self) -> Self:
        """Fetch its record and its root again."""
        return self._load(await self._call("GET"))

    @operation
    async def update(
        self,
        *,
        budget: dict[str, float] | None = None,
        network: dict[str, list[str]] | bool | None = None,
        metadata: dict[str, Any] | None = None,
        spend: float = 0,
    ) -> Self:
        """Replace the budget or the network, merge metadata, or report cost that no action carried."""
        changes = given(budget=budget, network=network, metadata=metadata, spend=spend)
        return self._load(await self._call("PATCH", "", changes))

    @operation
    async def node(self, id: str) -> Node:
        """One of its nodes, by its id."""
        node = Node._bind(self._transport, await self._transport.call("GET", f"/v1/nodes/{segment(id)}"))
        if node.tree != self.id:
            raise InvalidRequest(f"node {id} is in another tree; `Client.node` finds a node of any tree")
        return node

    @streaming
    async def nodes(self) -> AsyncGenerator[Node]:
        """Every node, oldest first, pruned ones too."""
        async for node in self._nodes():
            yield node

    @streaming
    async def batch(
        self, items: Iterable[tuple[Node | str, ActionLike]], *, id: str | None = None
    ) -> AsyncGenerator[tuple[int, Node | TreesearchError]]:
        """Expand any nodes at once. Yields each item's position with its node or error, as they finish.

        Closing the iterator cancels what is left, and so does `cancel(id)`.
        """
        bodies = [{"node": id_of(node), "action": as_action(action)} for node, action in items]
        waves = (slice(at, min(at + MAX_BATCH, len(bodies))) for at in range(0, len(bodies), MAX_BATCH))
        for part in (part for wave in waves for part in fitting(bodies, wave)):
            body = given(items=bodies[part], id=id)
            async with aclosing(self._transport.lines("POST", "/v1/batches", body)) as results:
                async for result in results:
                    yield part.start + result["index"], result_of(self._transport, result)

    @operation
    async def cancel(self, batch: str) -> None:
        """Cancel what is left of the batch with that `id`."""
        await self._transport.call("DELETE", f"/v1/batches/{segment(batch)}")

    @operation
    async def events(self, after: int = 0, *, limit: int = 1000, wait: float = 0) -> list[Event]:
        """Those past the cursor `after`. If there are none, waits up to `wait` seconds for one."""
        reply = await self._call("GET", "/events", after=after, limit=limit, wait=wait)
        return [Event(**event) for event in reply["events"]]

    @operation
    async def load_state(self) -> tuple[bytes, int]:
        """The trainer's own state and its version, which is 0 if none was saved."""
        reply = await self._call("GET", "/state")
        return base64.b64decode(reply["data"]), reply["version"]

    @operation
    async def save_state(self, data: bytes, version: int) -> int:
        """Replace the state if it is still at `version`, or raise `Conflict`. Returns the new version."""
        reply = await self._call("PUT", "/state", {"data": base64.b64encode(data).decode(), "version": version})
        return int(reply["version"])

    @operation
    async def prune(
        self,
        *,
        keep_best: int | None = None,
        reroot: Node | str | None = None,
        max_bytes: int | None = None,
        purge: bool = False,
        dry_run: bool = False,
    ) -> Pruned:
        """By one policy: keep the paths to the best nodes, keep one node's subtree, or fit a number of bytes."""
        policy = given(keep_best=keep_best, reroot=reroot and id_of(reroot), max_bytes=max_bytes)
        pruned = Pruned(**await self._call("POST", "/prune", policy | {"purge": purge, "dry_run": dry_run}))
        self._load(await self._call("GET"))
        return pruned

    @operation
    async def regrade(
        self,
        scorer: Scorer,
        name: str = "reward",
        *,
        parallel: int = 4,
        on_node: Callable[[Node], object] | None = None,
    ) -> Regraded:
        """Score every node anew, as the score `name`. No score changes until all are known.

        A new `reward` also replaces the estimates, and the visits and values that were backed up from them.
        """
        nodes = [node async for node in self._nodes()]
        regraded = await regrade(nodes, scorer, name, parallel, on_node)
        self._load(await self._call("GET"))
        return regraded

    @operation
    async def export(
        self,
        format: str,
        to: Destination,
        *,
        node: Node | str | None = None,
        min_gap: float | None = None,
        group: Iterable["Tree | str"] = (),
        score: str | None = None,
    ) -> int:
        """Write the tree as jsonl, atif, preferences, advantages, graphml, dot or html. Returns the bytes written.

        For preferences, `min_gap` is the least difference in a pair. For advantages, `group` names the other trees
        of the same task. For the rest, `node` picks one path. `score` stands in for the reward.
        """
        query = _export_query(format, node, min_gap, group, score)
        return await self._transport.download(f"/v1/trees/{self.id}/export", to, **query)

    @streaming
    async def export_rows(
        self,
        format: str = "jsonl",
        *,
        node: Node | str | None = None,
        min_gap: float | None = None,
        group: Iterable["Tree | str"] = (),
        score: str | None = None,
    ) -> AsyncGenerator[dict[str, Any]]:
        """What `export` would write, a line at a time and parsed."""
        if format.lower() in ("graphml", "dot", "html"):
            raise InvalidRequest(f"{format} has no rows; write it to a file with `export`")
        query = _export_query(format, node, min_gap, group, score)
        async with aclosing(self._transport.lines("GET", f"/v1/trees/{self.id}/export", **query)) as rows:
            async for row in rows:
                yield row

    @operation
    async def save(self, to: Destination) -> int:
        """Write the tree and its snapshots as one archive, for any server to load. Returns the bytes written."""
        return await self._transport.download(f"/v1/trees/{self.id}/archive", to)

    @operation
    async def browser_url(self, *, read_only: bool = False, limited: bool = False) -> str:
        """A link that opens the tree in the lineage browser. For an hour, it signs in whoever follows it.

        It opens the project's other trees too, unless it is `limited`.
        """
        body = given(kind="link", read_only=read_only, tree=self.id if limited else None)
        reply = await self._transport.call("POST", "/v1/tokens", body)
        return f"{self._transport.url}/#tree={self.id}&token={reply['token']}"

    @operation
    async def delete(self) -> Pruned:
        """Remove the tree for good: its records, and its pinned nodes too."""
        return Pruned(**await self._call("DELETE"))

    async def _nodes(self) -> AsyncGenerator[Node]:
        after = 0
        while after is not None:
            page = await self._call("GET", "/nodes", after=after)
            for record in page["nodes"]:
                yield Node._bind(self._transport, record)
            after = page["next"]


def _export_query(
    format: str, node: Node | str | None, min_gap: float | None, group: Iterable[Tree | str], score: str | None
) -> dict[str, Any]:
    trees = [*map(id_of, [group] if isinstance(group, Tree | str) else group)]
    return {"format": format, "node": node and id_of(node), "min_gap": min_gap, "group": trees, "score": score}
