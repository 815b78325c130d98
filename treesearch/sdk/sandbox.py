"""A sandbox, as a client holds it."""

from contextlib import suppress
from typing import Any, Self

from treesearch.errors import TreesearchError
from treesearch.models.actions import Observation
from treesearch.models.lifetime import Snapshot
from treesearch.models.records import SandboxRecord
from treesearch.sdk.handle import ActionLike, Handle, as_action, given, id_of
from treesearch.sdk.node import Node
from treesearch.sdk.operations import operation


class Sandbox(Handle, SandboxRecord):
    """A live VM, with a current node in its tree. As a context manager, it closes on exit."""

    _route = "/v1/sandboxes"

    @operation
    async def run(self, /, action: ActionLike, **options: Any) -> Observation:
        """Do an action. It makes no node. `options`, such as `timeout`, are further fields of the action."""
        return Observation(**await self._call("POST", "/run", as_action(action, **options)))

    @operation
    async def read(self, path: str) -> bytes:
        """A file's bytes."""
        return await self._transport.read(f"/v1/sandboxes/{self.id}/files", path=path)

    @operation
    async def checkpoint(self) -> Node:
        """Capture it as a child of its current node, and make that child current. It keeps running."""
        node = Node._bind(self._transport, await self._call("POST", "/checkpoint"))
        self.node = node.id
        return node

    @operation
    async def rollback(self, node: Node | str) -> Self:
        """Put it on any node of its tree. If that fails, it is as it was."""
        return self._load(await self._call("POST", "/rollback", {"node": id_of(node)}))

    @operation
    async def pause(self) -> Self:
        """Capture it as a node and end its VM. Its next use resumes it."""
        return self._load(await self._call("POST", "/pause"))

    @operation
    async def resume(self) -> Self:
        """Let it run again after a pause."""
        return self._load(await self._call("POST", "/resume"))

    @operation
    async def update(self, /, **lifetime: Any) -> Self:
        """Change its lifetime. A timeout counts from now."""
        return self._load(await self._call("PATCH", "", lifetime))

    @operation
    async def fork(self, count: int = 1, *, key: str | None = None) -> "list[Sandbox]":
        """Copies of it as it is now: all of them, or none. A retry under `key` gets the same ones."""
        records = (await self._call("POST", "/fork", given(count=count, key=key)))["sandboxes"]
        copies = [Sandbox._bind(self._transport, record) for record in records]
        try:
            self._load(await self._call("GET"))
        except BaseException:
            await discard(copies if key is None else [])
            raise
        return copies

    @operation
    async def snapshot(self, name: str | None = None) -> Snapshot:
        """Capture it under a name that `Client.start` takes. No prune takes the node."""
        snapshot = Snapshot(**await self._call("POST", "/snapshots", {"name": name}))
        self.node = snapshot.node
        return snapshot

    @operation
    async def refresh(self) -> Self:
        """Fetch its record again."""
        return self._load(await self._call("GET"))

    @operation
    async def close(self) -> None:
        """End it. Whatever it did since its last checkpoint is gone."""
        await self._call("DELETE")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._call("DELETE")


async def discard(sandboxes: list[Sandbox]) -> None:
    """For a call that is failing, whose own error is the one to tell."""
    for sandbox in sandboxes:
        with suppress(TreesearchError):
            await sandbox._call("DELETE")
