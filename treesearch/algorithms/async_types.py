"""What tells a type checker that a search of a tree from `AsyncClient` is awaited."""
# mypy: disable-error-code="override"

from collections.abc import Awaitable, Callable, Coroutine
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Protocol, TypeVar, cast, overload

from treesearch.algorithms.search import Outcome, Search
from treesearch.sdk.async_types import AsyncNode, AsyncTree
from treesearch.sdk.handle import ActionLike
from treesearch.sdk.operations import operation
from treesearch.sdk.scores import Score

P = ParamSpec("P")
T = TypeVar("T", covariant=True)

if TYPE_CHECKING:

    class AsyncSearch(Search):
        tree: AsyncTree
        start: AsyncNode

        def __init__(
            self,
            tree: AsyncTree,
            policy: Callable[[AsyncNode, int], Awaitable[ActionLike | None] | ActionLike | None],
            scorer: Callable[[AsyncNode], Awaitable[Score | float] | Score | float],
            *,
            start: AsyncNode | None = None,
            parallel: int = 4,
            goal: float | None = None,
            on_node: Callable[[AsyncNode], object] | None = None,
        ) -> None: ...
        async def run(self, algorithm: Callable[[], Awaitable[str]]) -> Outcome: ...
        async def step(self, parent: AsyncNode, index: int) -> AsyncNode | None: ...
        async def visit(self, node: AsyncNode | None, discount: float = 1, lease: str | None = None) -> None: ...

else:
    AsyncSearch = Search


class _ForBothClients(Protocol[P, T]):
    @overload
    def __call__(self, search: AsyncSearch, *arguments: P.args, **options: P.kwargs) -> Coroutine[Any, Any, T]: ...
    @overload
    def __call__(self, search: Search, *arguments: P.args, **options: P.kwargs) -> T: ...


def algorithm(function: Callable[Concatenate[Search, P], Coroutine[Any, Any, T]]) -> _ForBothClients[P, T]:
    """An `operation`, with the types of both clients."""
    return cast(_ForBothClients[P, T], operation(function))
