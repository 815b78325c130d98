"""What every algorithm builds on: steps that happen once, however often a search is killed and started again."""

import asyncio
import inspect
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Mapping
from concurrent.futures import Future, InvalidStateError
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from threading import Lock
from typing import Any

from treesearch.algorithms.jobs import FAULTS, Jobs
from treesearch.errors import BudgetSpent, Conflict, Forbidden, InvalidRequest, NodeTerminal, TreesearchError
from treesearch.sdk.handle import ActionLike, as_action, given
from treesearch.sdk.node import Node
from treesearch.sdk.operations import operation, resolve
from treesearch.sdk.scores import Scorer, as_score, ending_of
from treesearch.sdk.tree import Tree

Policy = Callable[[Node, int], ActionLike | None]
"""Gives action number 0, 1, 2... to try from a node, or None when it has no more. A sampler ignores the number."""

_WARM_AFTER_SECONDS = 0.1
"""A policy that answers sooner would gain nothing from a warmed fork."""


class ContextExceeded(InvalidRequest):
    """Raised by a policy whose model cannot take the path to a node. A search marks that node `truncated`."""


class CallRefused(InvalidRequest):
    """The endpoint will not take the call that a node's agent wrote. A search counts that as one fault."""


@dataclass(frozen=True)
class Outcome:
    """How a search ended, and what it found."""

    reason: str
    """`goal`, `stopped`, `finished`, `exhausted`, or a budget: `nodes`, `depth`, `seconds`, `bytes` or `cost`."""
    best: Node | None
    """The node with the highest reward, and the oldest of those, as with `tree.best`."""
    leaves: list[Node] = field(repr=False)
    """The nodes that have a visit and no child."""
    faults: list[TreesearchError]
    """Steps that were given up. They have no reward and no visit."""


class _Stop(Exception):
    """Its text is the reason."""


class Search:
    """A policy and a scorer, on the part of a tree below `start`. Up to `parallel` steps are under way at once.

    They are threads if the tree is from `Client`. If it is from `AsyncClient` they are asyncio tasks, the policy and
    the scorer may be async, and algorithms and the operations below are awaited.

    All progress is on the server. Action `i` from a node has the key `NODE/i`, a node has been scored once it has an
    estimate, and its first visit is backed up under its id.
    """

    def __init__(
        self,
        tree: Tree,
        policy: Policy,
        scorer: Scorer,
        *,
        start: Node | None = None,
        parallel: int = 4,
        goal: float | None = None,
        on_node: Callable[[Node], object] | None = None,
    ) -> None:
        require_positive(parallel=parallel)
        if not isinstance(tree, Tree):
            raise InvalidRequest(f"a search takes a tree, as `client.tree` gives it, not a {type(tree).__name__}")
        if tree._transport.blocking and any(map(inspect.iscoroutinefunction, (policy, scorer, on_node))):
            raise InvalidRequest("an async policy, scorer or on_node needs a tree from `AsyncClient`")
        if start and start._transport.blocking != tree._transport.blocking:
            raise InvalidRequest("`start` and the tree must both be from `Client`, or both from `AsyncClient`")
        if start and start.tree != tree.id:
            raise InvalidRequest(f"node {start.id} is in another tree")
        self.tree, self.start, self.goal, self._transport = tree, start or tree.root, goal, tree._transport
        self._policy, self._scorer, self._parallel, self._on_node = policy, scorer, parallel, on_node
        self._lock, self._stop_asked, self._ended = Lock(), False, Future[str]()
        self._thinking: list[str] = []
        """The node of each slow call to the policy that is under way."""

    @operation
    async def run(self, algorithm: Callable[[], str | Awaitable[str]]) -> Outcome:
        """Load what earlier runs made, and call `algorithm`, which returns its reason to end."""
        await self._load()
        try:
            try:
                reason = await resolve(algorithm())
                await resolve(self.jobs.join())
            except _Stop as stop:
                reason = str(stop)
                await resolve(self.jobs.join(_Stop))
        except Exception:
            self._end("stopped")
            await resolve(self.jobs.join(Exception))
            raise
        finally:
            self._end("stopped")
            self._stop_asked = False
            await self.jobs.cancel()
        if reason == "exhausted" and any(self._too_deep(node) and not node.terminal for node in self.nodes.values()):
            reason = "depth"
        await resolve(self.tree.refresh())
        parents = {node.parent for node in self.nodes.values()}
        leaves = [node for node in self.nodes.values() if node.visits and node.id not in parents]
        best = self.best and await resolve(self.best.refresh())
        return Outcome("goal" if self.solved else reason, best, leaves, self.jobs.faults)

    def stop(self) -> None:
        """End the run that is going on, or else the next, from any thread. Its reason is `stopped`.

        Steps that have reached a VM are finished and scored. Calls to the policy are not waited for.
        """
        self._stop_asked = True
        self._end("stopped")

    @property
    def ended(self) -> str | None:
        """Why no more steps may begin, if that is so."""
        return self._ended.result() if self._ended.done() else None

    @property
    def solved(self) -> bool:
        return self.goal is not None and self.best is not None and (self.best.reward or 0) >= self.goal

    def is_open(self, node: Node) -> bool:
        """Whether it can have children. A linked node leaves that to the node that it is linked to."""
        return node.state == "ready" and not (node.terminal or node.link or self._too_deep(node))

    def claim(self, node: Node, width: float = float("inf"), first: int = 0) -> int | None:
        """The number of an action that no one has tried from this node, if it has had fewer than `width`."""
        claimed = self._claimed[node.id]
        index = next(index for index in count(first) if index not in claimed)
        if not self.is_open(node) or index >= min(width, self._action_counts.get(node.id, width)):
            return None
        claimed.add(index)
        return index

    @operation
    async def step(self, parent: Node, index: int) -> Node | None:
        """The scored child by that action, made now unless it was before. None if there is no such action."""
        child = await self.child(parent, index)
        return child and await self.score(child)

    @operation
    async def visit(self, node: Node | None, discount: float = 1, lease: str | None = None) -> None:
        """Back up a node's estimate, unless that was done before."""
        if node and not node.visits and node.estimate is not None:
            await resolve(node.backup(node.estimate, key=node.id, lease=lease, discount=discount))

    async def child(self, parent: Node, index: int, metadata: Mapping[str, Any] | None = None) -> Node | None:
        """The first half of a step. `metadata` is added to the policy's."""
        key = f"{parent.id}/{index}"
        if not (child := self._by_key.get(key)) and (action := await self._action(parent, index)) is not None:
            child = await self._expand(parent, action, key, metadata)
            if child and child.estimate is None:
                await self._register(child)
        return child

    async def score(self, node: Node) -> Node:
        """The second half of a step."""
        if node.estimate is None and node.state == "ready":
            try:
                await resolve(record_score(node, self._scorer))
            except FAULTS:
                await resolve(node.update(terminal="errored"))
                raise
            await self._register(node)
        elif node.id not in self.nodes:
            await self._register(node)
        return node

    async def recover(self, discount: float = 1) -> None:
        """Score and count the nodes that a killed search left half done."""

        async def finish(node: Node) -> None:
            await resolve(self.visit(await self.score(node), discount))

        for node in [node for node in self.nodes.values() if not node.visits and node.terminal != "errored"]:
            await resolve(self.jobs.start(finish, node))
        await resolve(self.jobs.join())

    async def _load(self) -> None:
        self.jobs, self._ended = Jobs(self._transport, self._parallel), Future[str]()
        self._awaited_end = self._ended if self._transport.blocking else asyncio.wrap_future(self._ended)
        if self._stop_asked:
            self._end("stopped")
        self.nodes: dict[str, Node] = {}
        self.best: Node | None = None
        self._by_key: dict[str | None, Node] = {}
        self._claimed: defaultdict[str, set[int]] = defaultdict(set)
        self._action_counts: dict[str, int] = {}  # How many a node has, once the policy has run out.
        await resolve(self.tree.refresh())
        await resolve(self.start.refresh())
        async for node in self.tree._nodes():
            parent, _, index = (node.key or "").partition("/")
            if parent == node.parent and index.isdecimal() and (parent == self.start.id or parent in self.nodes):
                self._claimed[parent].add(int(index))
                await self._register(node)

    def _end(self, reason: str) -> None:
        with suppress(InvalidStateError):  # The first reason stands.
            self._ended.set_result(reason)

    async def _action(self, parent: Node, index: int) -> ActionLike | None:
        if not self.is_open(parent):
            return None
        await self._require_budget()
        try:
            action = await self._sample(parent, index)
        except ContextExceeded as error:
            await self._truncate(parent, error)
            return None
        except CallRefused as error:
            if parent != self.start:  # There it would be so on every path.
                self._limit_actions(parent, 0)
                self.jobs.tolerate(error)
            raise
        if action is None:
            self._limit_actions(parent, index)
        return action

    async def _require_budget(self) -> None:
        """Before the policy is asked, since its answer may cost money."""
        if reason := self.ended:
            raise _Stop(reason)
        for name, limit in (await resolve(self.tree.refresh())).budget.items():
            if name != "depth" and getattr(self.tree.spent, name) >= limit:
                raise _Stop(name)

    async def _sample(self, parent: Node, index: int) -> ActionLike | None:
        sample, ended = self.jobs.spawn(self._policy, parent, index), self._awaited_end
        if not await self.jobs.first_done(sample, ended, timeout=_WARM_AFTER_SECONDS):
            with self._warming(parent):
                await self.jobs.first_done(sample, ended)
        if ended.done():
            sample.cancel()
            raise _Stop(ended.result())
        action: ActionLike | None = sample.result()
        return action

    @contextmanager
    def _warming(self, parent: Node) -> Iterator[None]:
        """Ask for a fork for this call of the policy. Nothing depends on the answer, which may be a refusal."""
        self._thinking.append(parent.id)
        try:
            self.jobs.spawn(partial(parent.warm, up_to=self._thinking.count(parent.id)))
            yield
        finally:
            self._thinking.remove(parent.id)

    def _limit_actions(self, parent: Node, actions: int) -> None:
        with self._lock:
            self._action_counts[parent.id] = min(actions, self._action_counts.get(parent.id, actions))

    async def _truncate(self, node: Node, error: ContextExceeded) -> None:
        self._limit_actions(node, 0)
        if node == self.start:  # There is no path to cut, and a model with more room may yet start here.
            self.jobs.faults.append(error)
            return
        self.nodes.get(node.id, node).terminal = node.terminal = "truncated"
        await resolve(node.update(terminal="truncated", metadata={"context_exceeded": True}))

    async def _expand(
        self, parent: Node, action: ActionLike, key: str, metadata: Mapping[str, Any] | None
    ) -> Node | None:
        try:
            body = as_action(action) | {"key": key}
            if metadata and isinstance(own := body.get("metadata") or {}, Mapping):
                body["metadata"] = {**own, **metadata}
            return await self._send(parent, body)
        except (InvalidRequest, Forbidden) as error:  # One bad sample says nothing about the next.
            self.jobs.tolerate(error)
            raise
        except BudgetSpent as error:
            await self._require_budget()
            if "nodes budget" not in error.message:  # This step wrote too much, or the project's quota is spent.
                self.jobs.tolerate(error)
                raise
            raise _Stop("nodes") from None  # The last of them are still being made.
        except NodeTerminal:  # It was truncated meanwhile.
            await resolve(parent.refresh())
            return None
        except Conflict:  # A killed trainer's step may have finished since, with another sample.
            if earlier := [child for child in await resolve(parent.children()) if child.key == key]:
                return earlier[0]
            raise

    async def _send(self, parent: Node, action: dict[str, Any]) -> Node:
        if self._transport.blocking:
            return parent.expand([action])[0]
        # A cancelled task hangs up. That cancels a batch, whereas an expand that has a key would run on.
        batch: Any = self.tree.batch([(parent, action)])
        [child] = [result async for _, result in batch]
        if not isinstance(child, Node):
            raise child
        return child

    async def _register(self, node: Node) -> None:
        with self._lock:
            self.nodes[node.id] = self._by_key[node.key] = node
            if node.estimate is None:
                return
            best = self.best
            if node.reward is not None and (not best or (node.reward, -node.created) > (best.reward, -best.created)):
                self.best = node
            if self.solved:
                self._end("goal")
            told = self._on_node and self._on_node(node)
        if not self._transport.blocking:
            await resolve(told)

    def _too_deep(self, node: Node) -> bool:
        return node.depth >= self.tree.budget.get("depth", float("inf"))


@operation
async def record_score(node: Node, scorer: Scorer) -> Node:
    score = as_score(await resolve(scorer(node)))
    changes = given(reward=score.reward, estimate=score.estimate, terminal=ending_of(node, score))
    changes |= given(scores=dict(score.scores) or None, metadata=dict(score.metadata) or None)
    if node.terminal == "errored":  # An earlier try to score it failed.
        changes.setdefault("terminal", False)
    return await resolve(node.update(**changes))


def require_positive(**numbers: float) -> None:
    for name, number in numbers.items():
        if not number > 0:
            raise InvalidRequest(f"{name} must be above 0, not {number}")
