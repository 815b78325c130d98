"""The two clients."""

from typing import TYPE_CHECKING, Any, Self

import httpx

from treesearch.records import CheckReport, TreeRecord
from treesearch.sdk.handle import given
from treesearch.sdk.node import Node
from treesearch.sdk.sandbox import Sandbox
from treesearch.sdk.transport import Transport, operation, segment
from treesearch.sdk.tree import Tree


class _Operations:
    _transport: Transport

    @property
    def url(self) -> str:
        return self._transport.url

    @property
    def api_key(self) -> str:
        return self._transport.api_key

    @operation
    async def tree(
        self,
        name: str | None = None,
        template: str | None = None,
        *,
        budget: dict[str, float] | None = None,
        network: dict[str, list[str]] | bool | None = None,
        metadata: dict[str, Any] | None = None,
    ) -> Tree:
        """Open the tree of that name, or make it from `template`, which is `base` unless given."""
        body = given(name=name, template=template, budget=budget, network=network, metadata=metadata)
        return Tree._bind(self._transport, await self._transport.call("POST", "/v1/trees", body))

    @operation
    async def get_tree(self, id_or_name: str) -> Tree:
        """Like `tree`, but raises `NotFound` in place of making one."""
        found = (await self._transport.call("GET", "/v1/trees", name=id_or_name))["trees"]
        path = f"/v1/trees/{found[0]['id'] if found else segment(id_or_name)}"
        return Tree._bind(self._transport, await self._transport.call("GET", path))

    @operation
    async def trees(self) -> list[TreeRecord]:
        """Their records, most recently active first."""
        return [TreeRecord(**record) for record in (await self._transport.call("GET", "/v1/trees"))["trees"]]

    @operation
    async def node(self, id: str) -> Node:
        return Node._bind(self._transport, await self._transport.call("GET", f"/v1/nodes/{segment(id)}"))

    @operation
    async def sandbox(self, id: str) -> Sandbox:
        return Sandbox._bind(self._transport, await self._transport.call("GET", f"/v1/sandboxes/{segment(id)}"))

    @operation
    async def sandboxes(self) -> list[Sandbox]:
        records = (await self._transport.call("GET", "/v1/sandboxes"))["sandboxes"]
        return [Sandbox._bind(self._transport, record) for record in records]

    @operation
    async def server(self) -> dict[str, Any]:
        """The server's version, monitor, limits and load."""
        return dict(await self._transport.call("GET", "/v1/server"))

    @operation
    async def check(self) -> CheckReport:
        """Hash everything that any node needs."""
        return CheckReport(**await self._transport.call("POST", "/v1/check"))

    @operation
    async def gc(self) -> int:
        """Free every blob that nothing needs, and return the bytes. A prune needs no such help."""
        return int((await self._transport.call("POST", "/v1/gc"))["bytes_freed"])

    @operation
    async def close(self) -> None:
        await self._transport.close()


class Client(_Operations):
    """Defaults come from `TREESEARCH_URL` and `TREESEARCH_API_KEY`. Threads may share one."""

    def __init__(self, url: str | None = None, api_key: str | None = None) -> None:
        self._transport = Transport(url, api_key, httpx.Client)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


if TYPE_CHECKING:

    class _Awaited:
        """The operations' signatures describe `Client`, so a type checker is told nothing about these."""

        _transport: Transport

        def __getattr__(self, name: str) -> Any: ...

else:
    _Awaited = _Operations


class AsyncClient(_Awaited):
    """Like `Client`, but every operation, on it and on its trees, nodes and sandboxes, is awaited."""

    def __init__(self, url: str | None = None, api_key: str | None = None) -> None:
        self._transport = Transport(url, api_key, httpx.AsyncClient)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
