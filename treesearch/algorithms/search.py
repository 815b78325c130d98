"""What every algorithm builds on: steps that happen once, however often a search is killed and started again."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, InvalidStateError, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from threading import Lock
from typing import Any

from treesearch.algorithms.threads import FAULTS, SearchThreads, in_background
from treesearch.errors import BudgetSpent, Conflict, Forbidden, InvalidRequest, NodeTerminal, TreesearchError
from treesearch.sdk.handle import ActionLike, as_action, given
from treesearch.sdk.node import Node
from treesearch.sdk.scores import Scorer, as_score, ending_of
from treesearch.sdk.tree import Tree

Policy = Callable[[Node, int], ActionLike | None]
"""Gives action number 0, 1, 2... to try from a node, or None when it has no more. A sampler ignores the number."""

_WARM_AFTER_SECONDS = 0.1
"""A policy that answers sooner would gain nothing from a warmed fork."""


class ContextExceeded(InvalidRequest):
    """Raised by a policy whose model cannot take the path to a node. A search marks that node `truncated`."""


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
    """A policy and a scorer, on the part of a tree below `start`. Both are called from up to `parallel` threads.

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
        if not isinstance(tree, Tree) or not tree._transport.blocking:
            raise InvalidRequest("a search takes a tree from `Client`; from async code, run it in a thread")
        if start and start.tree != tree.id:
            raise InvalidRequest(f"node {start.id} is in another tree")
        self.tree, self.start, self.goal = tree, start or tree.root, goal
        self._policy, self._scorer, self._parallel, self._on_node = policy, scorer, parallel, on_node
        self._lock, self._stop_asked, self._ended = Lock(), False, Future[str]()
        self._thinking: list[str] = []
        """The node of each slow call to the policy that is under way."""

    def run(self, algorithm: Callable[[], str]) -> Outcome:
        """Load what earlier runs made, and call `algorithm`, which returns its reason to end."""
        self._load()
        try:
            try:
                reason = algorithm()
                self.jobs.join()
            except _Stop as stop:
                reason = str(stop)
                self.jobs.join(_Stop)
        except Exception:
            self._end("stopped")
            self.jobs.join(Exception)
            raise
        finally:
            self._end("stopped")
            self._stop_asked = False
        if reason == "exhausted" and any(self._too_deep(node) and not node.terminal for node in self.nodes.values()):
            reason = "depth"
        self.tree.refresh()
        parents = {node.parent for node in self.nodes.values()}
        leaves = [node for node in self.nodes.values() if node.visits and node.id not in parents]
        return Outcome("goal" if self.solved else reason, self.best and self.best.refresh(), leaves, self.jobs.faults)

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

    def claim(self, node: Node, width: float = float("inf")) -> int | None:
        """The number of an action that no one has tried from this node, if it has had fewer than `width`."""
        claimed = self._claimed[node.id]
        index = next(index for index in count() if index not in claimed)
        if not self.is_open(node) or index >= min(width, self._action_counts.get(node.id, width)):
            return None
        claimed.add(index)
        return index

    def step(self, parent: Node, index: int) -> Node | None:
        """The scored child by that action, made now unless it was before. None if there is no such action."""
        child = self._by_key.get(f"{parent.id}/{index}") or self._make(parent, index)
        return child and self._score(child)

    def visit(self, node: Node | None, discount: float = 1, lease: str | None = None) -> None:
        """Back up a node's estimate, unless that was done before."""
        if node and not node.visits and node.estimate is not None:
            node.backup(node.estimate, key=node.id, lease=lease, discount=discount)

    def recover(self, discount: float = 1) -> None:
        """Score and count the nodes that a killed search left half done."""
        for node in [node for node in self.nodes.values() if not node.visits and node.terminal != "errored"]:
            self.jobs.start(lambda node: self.visit(self._score(node), discount), node)
        self.jobs.join()

    def _load(self) -> None:
        self.jobs, self._ended = SearchThreads(self._parallel), Future[str]()
        if self._stop_asked:
            self._end("stopped")
        self.nodes: dict[str, Node] = {}
        self.best: Node | None = None
        self._by_key: dict[str | None, Node] = {}
        self._claimed: defaultdict[str, set[int]] = defaultdict(set)
        self._action_counts: dict[str, int] = {}  # How many a node has, once the policy has run out.
        self.tree.refresh()
        self.start.refresh()
        for node in self.tree.nodes():
            parent, _, index = (node.key or "").partition("/")
            if parent == node.parent and index.isdecimal() and (parent == self.start.id or parent in self.nodes):
                self._claimed[parent].add(int(index))
                self._register(node)

    def _end(self, reason: str) -> None:
        with suppress(InvalidStateError):  # The first reason stands.
            self._ended.set_result(reason)

    def _make(self, parent: Node, index: int) -> Node | None:
        if not self.is_open(parent):
            return None
        self._require_budget()
        try:
            action = self._sample(parent, index)
        except ContextExceeded as error:
            self._truncate(parent, error)
            return None
        if action is None:
            self._limit_actions(parent, index)
            return None
        return self._expand(parent, action, f"{parent.id}/{index}")

    def _require_budget(self) -> None:
        """Before the policy is asked, since its answer may cost money."""
        if reason := self.ended:
            raise _Stop(reason)
        for name, limit in self.tree.refresh().budget.items():
            if name != "depth" and getattr(self.tree.spent, name) >= limit:
                raise _Stop(name)

    def _sample(self, parent: Node, index: int) -> ActionLike | None:
        sample, ended = in_background(self._policy, parent, index), self._ended
        either = list[Future[Any]]([sample, ended])
        if not wait(either, _WARM_AFTER_SECONDS, FIRST_COMPLETED).done:
            with self._warming(parent):
                wait(either, return_when=FIRST_COMPLETED)
        if ended.done():
            raise _Stop(ended.result())
        return sample.result()

    @contextmanager
    def _warming(self, parent: Node) -> Iterator[None]:
        """Ask for a fork for this call of the policy. Nothing depends on the answer, which may be a refusal."""
        self._thinking.append(parent.id)
        try:
            in_background(partial(parent.warm, up_to=self._thinking.count(parent.id)))
            yield
        finally:
            self._thinking.remove(parent.id)

    def _limit_actions(self, parent: Node, actions: int) -> None:
        with self._lock:
            self._action_counts[parent.id] = min(actions, self._action_counts.get(parent.id, actions))

    def _truncate(self, node: Node, error: ContextExceeded) -> None:
        self._limit_actions(node, 0)
        if node == self.start:  # There is no path to cut, and a model with more room may yet start here.
            self.jobs.faults.append(error)
            return
        self.nodes.get(node.id, node).terminal = node.terminal = "truncated"
        node.update(terminal="truncated", metadata={"context_exceeded": True})

    def _expand(self, parent: Node, action: ActionLike, key: str) -> Node | None:
        try:
            return parent.expand([as_action(action) | {"key": key}])[0]
        except (InvalidRequest, Forbidden) as error:  # One bad sample says nothing about the next.
            self.jobs.tolerate(error)
            raise
        except BudgetSpent as error:
            self._require_budget()
            if "nodes budget" not in error.message:  # This step wrote too much, or the project's quota is spent.
                self.jobs.tolerate(error)
                raise
            raise _Stop("nodes") from None  # The last of them are still being made.
        except NodeTerminal:  # It was truncated meanwhile.
            parent.refresh()
            return None
        except Conflict:  # A killed trainer's step may have finished since, with another sample.
            if earlier := [child for child in parent.children() if child.key == key]:
                return earlier[0]
            raise

    def _score(self, node: Node) -> Node:
        if node.estimate is None and node.state == "ready":
            try:
                record_score(node, self._scorer)
            except FAULTS:
                self._register(node.update(terminal="errored"))
                raise
            self._register(node)
        elif node.id not in self.nodes:
            self._register(node)
        return node

    def _register(self, node: Node) -> None:
        with self._lock:
            self.nodes[node.id] = self._by_key[node.key] = node
            if node.estimate is None:
                return
            best = self.best
            if node.reward is not None and (not best or (node.reward, -node.created) > (best.reward, -best.created)):
                self.best = node
            if self.solved:
                self._end("goal")
            if self._on_node:
                self._on_node(node)

    def _too_deep(self, node: Node) -> bool:
        return node.depth >= self.tree.budget.get("depth", float("inf"))


def record_score(node: Node, scorer: Scorer) -> Node:
    score = as_score(scorer(node))
    changes = given(reward=score.reward, estimate=score.estimate, terminal=ending_of(node, score))
    changes |= given(scores=dict(score.scores) or None, metadata=dict(score.metadata) or None)
    if node.terminal == "errored":  # An earlier try to score it failed.
        changes.setdefault("terminal", False)
    return node.update(**changes)


def require_positive(**numbers: float) -> None:
    for name, number in numbers.items():
        if not number > 0:
            raise InvalidRequest(f"{name} must be above 0, not {number}")
