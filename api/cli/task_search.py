"""Searching one task with a model, for `treesearch search`."""

import hashlib
import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from enum import StrEnum
from functools import partial
from typing import Any

from treesearch import Client, InvalidRequest, Node, NoReward, NotFound, Task, Tree, TreeRecord, TreesearchError
from treesearch.algorithms import AgentPolicy, ContextExceeded, Outcome, Search, beam, best_first, mcts, rollouts
from treesearch.algorithms.agent_policy import AgentFailed
from treesearch.algorithms.chat import ChatPolicy
from treesearch.algorithms.search import CallRefused
from treesearch.display import brief
from treesearch.tasks.legacy_digest import released_digest

_FLAGS = {"nodes": "nodes", "depth": "depth", "seconds": "seconds", "cost": "tokens"}


class Algorithm(StrEnum):
    mcts = "mcts"
    beam = "beam"
    best_first = "best-first"
    rollouts = "rollouts"


class EndpointFault(TreesearchError):
    """The model's endpoint failed, and not the task or the server."""


@dataclass(frozen=True)
class SearchConfig:
    """How each task is searched."""

    base_url: str
    model: str
    algorithm: Algorithm
    width: int
    parallel: int
    goal: float
    budget: dict[str, float]
    task_options: dict[str, Any]
    sampling: dict[str, Any]
    """The policy's options that shape the conversation. Only those that were given."""
    policy_options: dict[str, Any] = field(repr=False)
    """Its other options, which may change when a search goes on."""

    def policy(self, instruction: str) -> ChatPolicy | AgentPolicy:
        kind = AgentPolicy if "agent" in self.sampling else ChatPolicy
        return kind(self.base_url, self.model, instruction=instruction, **self.sampling, **self.policy_options)

    def start(self, task: Task, tree: Tree) -> Node:
        """An agent is started once, and every path goes on from its first call."""
        policy = self.policy(task.instruction)
        return policy.start(tree.root) if isinstance(policy, AgentPolicy) else tree.root

    def digest(self, *more: object) -> str:
        """Trees that differ in this are different experiments. Budgets and the network may be raised later."""
        settings = self.model, self.algorithm, self.task_options | {"network": None}, self.sampling, *more
        return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()

    @property
    def options(self) -> dict[str, Any]:
        """What `run_digest` stands for."""
        fixed = {"model": self.model, "algorithm": self.algorithm, "goal": self.goal}
        return fixed | {"temperature": self.policy_options["temperature"]} | self.task_options | self.sampling

    @property
    def run_digest(self) -> str:
        """A run's results are compared, so its temperature, goal and network are fixed too."""
        return self.digest(self.policy_options["temperature"], self.goal, self.task_options["network"])

    def open_tree(
        self, client: Client, task: Task, name: str | None, run: str | None, on_log: Callable[[str], object]
    ) -> Tree:
        """The task's tree, new or as an earlier command left it."""
        if not run and (released := self._released_tree(client, task, name)):
            return released.update(budget=self.budget, network=task.network)
        name = name or f"{task.name[:100]}-{self.algorithm}-{self.digest(task.digest())[:8]}"
        with suppress(NotFound):
            self.require_same(earlier := client.get_tree(name), run)
            if run and not earlier.spent.nodes and earlier.metadata.get("task_digest") != task.digest():
                earlier.delete()  # The task was repaired, and its tree has no step to lose.
        metadata: dict[str, Any] = {"search": self.run_digest if run else self.digest(), "options": self.options}
        metadata |= {"model": self.model, "algorithm": self.algorithm, "goal": self.goal}
        metadata |= {"task_path": str(task.folder), "task_options": self.task_options, "offline": task.offline}
        metadata |= {"run": run, "task": name.removeprefix(f"{run}/")} if run else {}
        return task.tree(client, name, budget=self.budget, metadata=metadata, on_log=on_log)

    def require_same(self, tree: TreeRecord, run: str | None) -> None:
        if tree.metadata.get("search") == (self.run_digest if run else self.digest()):
            return
        what, flag = (f"run {run!r}", "--run") if run else (f"tree {tree.name!r}", "--name")
        new = self.options
        old = kept if isinstance(kept := tree.metadata.get("options"), dict) else new
        differences = [f"{key} {brief(json.dumps(old.get(key)))}" for key in old | new if old.get(key) != new.get(key)]
        found = ", ".join(differences) or "another task, model or options"
        raise InvalidRequest(f"the {what} was searched with {found}; give the same options, or choose another {flag}")

    def _released_tree(self, client: Client, task: Task, name: str | None) -> Tree | None:
        """Format 1 named and marked its trees by another digest."""
        template, clean = self.task_options["template"], self.task_options["clean"] or None
        settings = released_digest(task.folder), self.model, self.algorithm.value, template, clean
        identity = hashlib.sha256(repr(settings).encode()).hexdigest()
        found = client.trees(metadata={"search": identity}) if not self.sampling else []
        found = [tree for tree in found if self.task_options.get("runtime") in (None, tree.runtime)]
        name = name or f"{task.name[:100]}-{self.algorithm}-{identity[:8]}"
        return next((client.get_tree(tree.id) for tree in found if tree.name == name), None)

    def passes_untouched(self, task: Task, tree: Tree) -> bool:
        """A grader that is broken shows here, before any token is spent."""
        if tree.root.reward is None:
            tree.root.update(reward=task.baseline(tree).reward)
        return (tree.root.reward or 0) >= self.goal


class TaskSearch:
    def __init__(
        self, config: SearchConfig, task: Task, tree: Tree, start: Node, on_node: Callable[[Node], object]
    ) -> None:
        self._config, self._policy, self._costs = config, config.policy(task.instruction), list[float]()
        scorer = partial(task.scorer, goal=config.goal)
        options: dict[str, Any] = {"parallel": config.parallel, "goal": config.goal, "on_node": on_node}
        self._search = Search(tree, self._sample, scorer, start=start, **options)
        self.stop = self._search.stop

    def run(self) -> Outcome:
        tree = self._search.tree
        before = tree.refresh().spent.cost
        outcome = self._explore(self._search, self._config.width)
        # A reply that made no node, as when the budget ran out meanwhile, was paid for all the same.
        if (unrecorded := sum(self._costs) - (tree.spent.cost - before)) > 0:
            tree.update(spend=unrecorded)
        return outcome

    def _sample(self, node: Node, index: int) -> dict[str, Any] | None:
        try:
            action = self._policy(node, index)
        except (ContextExceeded, CallRefused):
            raise
        except TreesearchError as error:
            raise EndpointFault(error.message) from error
        self._costs.append(action["cost"] if action else 0)
        return action

    def _explore(self, search: Search, width: int) -> Outcome:
        match self._config.algorithm:
            case Algorithm.mcts:
                return mcts(search, width=width, widening=0.25, exploration=0.5)
            case Algorithm.beam:
                return beam(search, width, branching=width)
            case Algorithm.best_first:
                return best_first(search, branching=width)
            case Algorithm.rollouts:
                return rollouts(search, width, length=int(self._config.budget["depth"]))


def cause_of(error: Exception) -> str:
    """For a task that has a tree."""
    causes = {EndpointFault: "endpoint", NoReward: "grader_failed", ContextExceeded: "instruction_too_long"}
    causes |= {CallRefused: "call_refused", AgentFailed: "agent_failed"}
    return next((cause for kind, cause in causes.items() if isinstance(error, kind)), "faults")


def why_unsolved(outcome: Outcome) -> tuple[str, str]:
    """A cause to count by, and a sentence."""
    if outcome.faults and not outcome.best:
        return cause_of(outcome.faults[-1]), f"no step could be scored; the last: {outcome.faults[-1]}"
    if flag := _FLAGS.get(outcome.reason):
        return f"{flag}_budget", f"the {flag} budget is spent; raise --{flag} to go on"
    if outcome.faults:
        return cause_of(outcome.faults[-1]), f"a path ended in a fault: {outcome.faults[-1]}"
    return "paths_ended", "every path has ended; try more --width"
