"""What a run has achieved. A run is the trees whose metadata names it, so all of this is read from the server."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from treesearch import Client, NotFound, Tree, TreeRecord
from treesearch.models.conversations import storable

_MAX_DETAIL = 1000


@dataclass(frozen=True)
class TaskResult:
    task: str
    cause: str | None
    """Why it is not solved. None if it is."""
    detail: str = ""
    reward: float | None = None
    tokens: int = 0
    nodes: int = 0
    tree: str | None = None
    offline: bool = False

    @property
    def solved(self) -> bool:
        return self.cause is None


@dataclass(frozen=True)
class RunSummary:
    run: str
    tasks: int
    solved: int
    tokens: int
    nodes: int
    failures: dict[str, int]
    """By cause, the commonest first."""

    @classmethod
    def of(cls, run: str, results: list[TaskResult]) -> "RunSummary":
        causes = Counter(result.cause for result in results if result.cause)
        tokens, nodes = sum(result.tokens for result in results), sum(result.nodes for result in results)
        return cls(run, len(results), len(results) - causes.total(), tokens, nodes, dict(causes.most_common()))


def record_outcome(tree: Tree, cause: str | None, detail: str = "") -> TaskResult:
    tree.update(metadata={"failure": cause and _failure(cause, detail)})
    return result_of(tree)


def record_not_started(client: Client, run: str, task: str, cause: str, detail: str, offline: bool) -> TaskResult:
    """A task with no tree has nowhere to keep its failure, so one tree with no steps keeps all of a run's."""
    failure = _failure(cause, detail) | {"offline": offline}
    client.tree(f"{run} (tasks not started)", metadata={"not_started": run, f"task {task}": failure})
    return _not_started(task, failure)


def result_of(tree: TreeRecord) -> TaskResult:
    """Whether it is solved comes from its rewards as they are now, so that a regrade leaves nothing stale."""
    metadata, goal = tree.metadata, tree.metadata.get("goal")
    failure = found if isinstance(found := metadata.get("failure"), dict) else {}
    reached = tree.best_reward is not None and tree.best_reward >= (goal if isinstance(goal, int | float) else 1)
    if reached and tree.best == tree.origin:
        failure = {"cause": "passes_unsolved", "detail": "its tests pass before any step"}
    elif reached:
        failure = {"cause": None}
    cause = failure.get("cause", "unfinished")
    return TaskResult(
        str(metadata.get("task", tree.name)),
        cause and str(cause),
        str(failure.get("detail", "")),
        tree.best_reward,
        round(tree.spent.cost),
        tree.spent.nodes,
        tree.name,
        bool(metadata.get("offline")),
    )


def results_by_run(trees: list[TreeRecord]) -> dict[str, list[TaskResult]]:
    """In the order of the trees, with each run's tasks by name."""
    runs: dict[str, list[TaskResult]] = {}
    for tree in trees:
        if isinstance(run := tree.metadata.get("run"), str):
            runs.setdefault(run, []).append(result_of(tree))
    for tree in trees:
        if isinstance(run := tree.metadata.get("not_started"), str):
            started = {f"task {result.task}" for result in runs.setdefault(run, [])}
            for key, failure in tree.metadata.items():
                if key.startswith("task ") and key not in started and isinstance(failure, dict):
                    runs[run].append(_not_started(key.removeprefix("task "), failure))
    return {run: sorted(results, key=lambda result: result.task) for run, results in runs.items()}


def results_of(client: Client, run: str) -> list[TaskResult]:
    trees = client.trees(run=run) + client.trees(metadata={"not_started": run})
    return results_by_run(trees).get(run) or _no_such(run)


def trees_of(client: Client, run: str) -> list[Tree]:
    """By name."""
    records = sorted(client.trees(run=run), key=lambda tree: tree.name) or _no_such(run)
    return [client.get_tree(record.id) for record in records]


def _failure(cause: str, detail: str) -> dict[str, Any]:
    return {"cause": cause, "detail": storable(detail[:_MAX_DETAIL])}


def _not_started(task: str, failure: dict[str, Any]) -> TaskResult:
    return TaskResult(task, str(failure.get("cause")), str(failure.get("detail")), offline=bool(failure.get("offline")))


def _no_such(run: str) -> Any:
    raise NotFound(f"there is no run {run!r} with a task that started; `treesearch runs` lists the runs")
