"""A task's result in a run, as its tree records it. The command line and the browser both read it from here."""

import sys
from dataclasses import dataclass

from treesearch.models.records import TreeRecord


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


def goal_of(tree: TreeRecord) -> float:
    goal = tree.metadata.get("goal")
    return float(goal) if isinstance(goal, int | float) and abs(goal) <= sys.float_info.max else 1


def result_of(tree: TreeRecord) -> TaskResult:
    """Whether it is solved comes from its rewards as they are now, so that a regrade leaves nothing stale."""
    metadata = tree.metadata
    failure = found if isinstance(found := metadata.get("failure"), dict) else {}
    reached = tree.best_reward is not None and tree.best_reward >= goal_of(tree)
    solved = reached and tree.best != tree.origin
    if reached:
        failure = {} if solved else {"cause": "passes_unsolved", "detail": "its tests pass before any step"}
    return TaskResult(
        str(metadata.get("task", tree.name)),
        None if solved else str(failure.get("cause") or "unfinished"),
        str(failure.get("detail", "")),
        tree.best_reward,
        round(tree.spent.cost),
        tree.spent.nodes,
        tree.name,
        bool(metadata.get("offline")),
    )


def not_started_in(tree: TreeRecord) -> list[TaskResult]:
    """A task with no tree has nowhere to keep its failure, so one tree with no steps keeps all of a run's."""
    return [
        TaskResult(
            key.removeprefix("task "), str(it.get("cause")), str(it.get("detail")), offline=bool(it.get("offline"))
        )
        for key, it in tree.metadata.items()
        if key.startswith("task ") and isinstance(it, dict)
    ]
