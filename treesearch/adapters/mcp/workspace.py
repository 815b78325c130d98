"""An assistant's sandbox and its tree: how they are found or made, kept alive, and left."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

from treesearch import AsyncClient, AsyncNode, AsyncSandbox, AsyncTree, Conflict, GuestDied, NotFound, TreesearchError
from treesearch.adapters.mcp.connection import ServerConnection

_LEASE_SECONDS = 60
"""Unless this process renews it, the sandbox pauses after this long, so a kill leaves no VM running."""
_RENEW_SECONDS = 15
_DAY = 86400
_TEMPORARY = {"mcp_temporary": True}
# A tree's metadata says where the next assistant goes on: from that sandbox if it is still there, or else that node.
_SANDBOX, _NODE, _NAMES = "mcp_sandbox", "mcp_node", "mcp_checkpoints"


@dataclass(frozen=True)
class WorkspaceOptions:
    tree: str | None = None
    template: str | None = None
    runtime: str | None = None
    network: bool = False


@dataclass
class OpenSandbox:
    """What a call works on."""

    tree: AsyncTree
    box: AsyncSandbox

    @property
    def names(self) -> dict[str, str]:
        """The ids of the checkpoints that have a name, oldest first."""
        return {"start": self.tree.origin, **self.tree.metadata.get(_NAMES, {})}

    async def name_checkpoint(self, node: AsyncNode, name: str) -> None:
        others = {key: id for key, id in self.tree.metadata.get(_NAMES, {}).items() if key != name}
        await self.tree.update(metadata={_NAMES: others | {name: node.id}})

    async def find(self, checkpoint: str) -> AsyncNode:
        try:
            return await self.tree.node(self.names.get(checkpoint, checkpoint))
        except NotFound:
            known = ", ".join(list(self.names)[-50:])
            raise NotFound(f"there is no checkpoint {checkpoint!r}; give a whole id, or one of: {known}") from None


class Workspace:
    def __init__(self, connection: ServerConnection, options: WorkspaceOptions) -> None:
        self._connection, self._options = connection, options
        self._tree_name = options.tree or f"mcp-{uuid.uuid4().hex[:12]}"
        self._box: AsyncSandbox | None = None
        self._turn, self._used = asyncio.Lock(), False
        self.base = ""
        """The node that the assistant last saved or went back to, which is what a diff starts from."""

    @asynccontextmanager
    async def turn(self, on_log: Callable[[str], object]) -> AsyncIterator[OpenSandbox]:
        """Calls have the sandbox one at a time, in the order in which they came."""
        async with self._turn:
            client = await self._connection.client()
            yield await (self._reconnect(client, self._box) if self._box else self._open(client, on_log))

    async def keep_alive(self) -> None:
        while True:
            await asyncio.sleep(_RENEW_SECONDS)
            if self._box:
                with suppress(TreesearchError):  # The next call will tell.
                    await self._box.update(timeout=_LEASE_SECONDS)

    async def close(self) -> None:
        async with self._turn:
            try:
                if self._used:
                    client = await self._connection.client()
                    with suppress(NotFound):
                        await self._leave(client, await client.get_tree(self._tree_name))
            finally:
                await self._connection.close()

    async def _open(self, client: AsyncClient, on_log: Callable[[str], object]) -> OpenSandbox:
        options, temporary = self._options, not self._options.tree
        await _remove_abandoned(client)
        self._used = True
        tree = await client.tree(
            self._tree_name,
            options.template,
            runtime=options.runtime,
            network=options.network,
            metadata=_TEMPORARY if temporary else None,
            on_log=on_log,
        )
        self.base = await _take_over(client, tree)
        self._box = await client.start(self.base, timeout=_LEASE_SECONDS, retention=_DAY if temporary else None)
        return OpenSandbox(await tree.update(metadata={_SANDBOX: self._box.id}), self._box)

    async def _reconnect(self, client: AsyncClient, box: AsyncSandbox) -> OpenSandbox:
        try:
            self._box = await client.sandbox(box.id)
        except NotFound:
            self._box = None
            with suppress(NotFound):
                await (await client.get_tree(box.tree)).update(metadata={_NODE: box.node, _SANDBOX: None})
            raise NotFound(
                "the sandbox was deleted, with all that had no checkpoint; the next call starts one"
            ) from None
        if self._box.recovered:
            await self._box.rollback(self._box.node)  # That clears the mark, so this is said once.
            raise GuestDied(
                f"the sandbox lost its machine, and is back at checkpoint {self._box.node}; go on from there"
            )
        return OpenSandbox(await client.get_tree(box.tree), self._box)

    async def _leave(self, client: AsyncClient, tree: AsyncTree) -> None:
        if not self._options.tree:
            for box in await client.sandboxes():
                if box.tree == tree.id:
                    await box.close()
            await tree.delete()
        elif self._box:
            box = await client.sandbox(self._box.id)
            await tree.update(metadata={_NODE: await _saved(box)})
            await box.close()


async def _take_over(client: AsyncClient, tree: AsyncTree) -> str:
    """The node at which the tree's last assistant stopped, or has got to."""
    if id := tree.metadata.get(_SANDBOX):
        with suppress(NotFound):
            box = await client.sandbox(id)
            await tree.update(metadata={_NODE: await _saved(box)})
            # One that still runs may have a live owner. If it has none, its lease pauses it.
            await (box.close() if box.state == "paused" else box.update(retention=_DAY))
    return str(tree.metadata.get(_NODE, tree.root.id))


async def _saved(box: AsyncSandbox) -> str:
    """A node with as much of its work as can be saved."""
    if box.state == "running":
        with suppress(GuestDied):
            await box.checkpoint()
    return box.node


async def _remove_abandoned(client: AsyncClient) -> None:
    """The temporary trees of assistants that were killed, once the server has deleted their sandboxes."""
    for record in await client.trees(metadata=_TEMPORARY):
        if record.updated < time.time() - _DAY:
            with suppress(NotFound, Conflict):  # A tree that has a sandbox refuses.
                await (await client.get_tree(record.id)).delete()
