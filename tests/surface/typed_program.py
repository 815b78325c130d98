"""Read by mypy, and never run. Each `type: ignore` is an error that mypy must find, or it reports the comment."""

from collections.abc import Generator
from typing import Any, Protocol, assert_type

from treesearch import (
    AsyncClient,
    AsyncNode,
    AsyncSandbox,
    AsyncTree,
    Client,
    Node,
    Observation,
    Regraded,
    Sandbox,
    Tree,
    TreesearchError,
)
from treesearch.algorithms import AsyncSearch, Outcome, Search, TreeOutcome, mcts, tree_rollouts


class Readable(Protocol):
    def read(self, path: str) -> bytes: ...


class Subclassed(Client):
    def gc(self) -> int:
        return super().gc()


def describe(tree: Tree, node: Node, sandbox: Sandbox) -> str:
    return f"{tree.name} {node.depth} {sandbox.state}"


async def scorer(node: AsyncNode) -> float:
    return (await node.grade("true")).reward


async def blocking() -> Readable:
    with Client() as client:
        tree = assert_type(client.tree("name"), Tree)
        [node] = assert_type(tree.root.expand(["true"]), list[Node])
        assert_type(tree.nodes(), Generator[Node, None, None])
        with node.branch()[0] as sandbox:
            assert_type(sandbox.rollback(node), Sandbox)
        assert_type(mcts(Search(tree, lambda node, index: "true", lambda node: 0), 5), Outcome)
        Search(tree, lambda node, index: "true", scorer)  # type: ignore[arg-type]
        node.read(1)  # type: ignore[arg-type]
        tree.regrade(scorer)  # type: ignore[arg-type]
        await node.refresh()  # type: ignore[misc]
        return node


async def awaited() -> None:
    async with AsyncClient() as client:
        assert_type(client.url, str)
        tree = assert_type(await client.tree("name"), AsyncTree)
        [node] = assert_type(await tree.root.expand(["true"]), list[AsyncNode])
        assert_type(await node.update(reward=1), AsyncNode)
        async for _, result in tree.batch([(node, "true")]):
            assert_type(result, AsyncNode | TreesearchError)
        async for row in tree.export_rows(node=node):
            assert_type(row, dict[str, Any])
        async with (await node.branch())[0] as sandbox:
            assert_type(sandbox, AsyncSandbox)
            assert_type(await sandbox.run("true"), Observation)
            assert_type(await sandbox.checkpoint(), AsyncNode)
        assert_type(await tree.regrade(scorer, on_node=lambda each: assert_type(each, AsyncNode)), Regraded)
        describe(tree, node, sandbox)
        search = AsyncSearch(tree, lambda node, index: "true", scorer)
        assert_type(await tree_rollouts(search, forks=2), TreeOutcome)
        await mcts(search, rule="ucb")  # type: ignore[call-overload]

        await node.read(1)  # type: ignore[arg-type]
        await client.tree(nmae="name")  # type: ignore[call-arg]
        await client.forest()  # type: ignore[attr-defined]
        node.warm()  # type: ignore[unused-coroutine]
        print(client.tree().root)  # type: ignore[attr-defined]
        list(tree.nodes())  # type: ignore[call-overload]
        with sandbox:  # type: ignore[misc]
            pass
