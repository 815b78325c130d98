"""treesearch runs and compare. A run is the trees whose metadata names it, so its results are read from the server."""

import sys
from collections import Counter
from dataclasses import asdict, dataclass
from math import comb
from typing import Annotated, Any

import typer

from api.cli.connect import ServerOptions, no_data_dir
from api.cli.options import Commands
from api.cli.output import say, show, warn
from treesearch import Client, NotFound, Tree, TreeRecord
from treesearch.display import brief
from treesearch.models.conversations import storable
from treesearch.models.runs import TaskResult, not_started_in, result_of

_MAX_DETAIL = 1000

commands = Commands()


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
    failure = _failure(cause, detail) | {"offline": offline}
    client.tree(f"{run} (tasks not started)", metadata={"not_started": run, f"task {task}": failure})
    return TaskResult(task, cause, str(failure["detail"]), offline=offline)


def results_by_run(trees: list[TreeRecord]) -> dict[str, list[TaskResult]]:
    """In the order of the trees, with each run's tasks by name."""
    runs: dict[str, list[TaskResult]] = {}
    for tree in trees:
        if isinstance(run := tree.metadata.get("run"), str):
            runs.setdefault(run, []).append(result_of(tree))
    for tree in trees:
        if isinstance(run := tree.metadata.get("not_started"), str):
            started = {result.task for result in runs.setdefault(run, [])}
            runs[run] += (result for result in not_started_in(tree) if result.task not in started)
    return {run: sorted(results, key=lambda result: result.task) for run, results in runs.items()}


def results_of(client: Client, run: str) -> list[TaskResult]:
    return results_by_run(records_of(client, run)).get(run) or _no_such(run)


def records_of(client: Client, run: str) -> list[TreeRecord]:
    """With the tree that keeps its tasks that did not start."""
    return client.trees(run=run) + client.trees(metadata={"not_started": run}) or _no_such(run)


def trees_of(client: Client, run: str) -> list[Tree]:
    """By name."""
    records = sorted(client.trees(run=run), key=lambda tree: tree.name) or _no_such(run)
    return [client.get_tree(record.id) for record in records]


def _failure(cause: str, detail: str) -> dict[str, Any]:
    return {"cause": cause, "detail": storable(detail[:_MAX_DETAIL])}


def _no_such(run: str) -> Any:
    raise NotFound(f"there is no run {run!r} with a task that started; `treesearch runs` lists the runs")


@commands.command()
def runs(
    server: ServerOptions, run: Annotated[str | None, typer.Argument(help="List this run's tasks.")] = None
) -> None:
    """List the runs, with their solved tasks, tokens and failures by cause."""
    if run is None and not (server.has_data or server.uses_login):
        warn(str(no_data_dir(server.folder)))
        return _show_summaries([])
    with server.connect() as client:
        if run is not None:
            results = results_of(client, run)
            rows = [(it.task, it.cause or "solved", it.reward, it.nodes, it.tokens, brief(it.detail)) for it in results]
            return show([*map(_as_json, results)], ("task", "result", "reward", "nodes", "tokens", "detail"), rows)
        summaries = [RunSummary.of(name, results) for name, results in results_by_run(client.trees()).items()]
    _show_summaries(summaries)


@commands.command()
def compare(
    server: ServerOptions,
    a: Annotated[str, typer.Argument(metavar="A", help="A run's name.")],
    b: Annotated[str, typer.Argument(metavar="B", help="Another run's name.")],
) -> None:
    """Compare two runs task by task. The totals cover only the tasks that both have."""
    with server.connect() as client:
        # Of a task's several trees, as a trainer makes, the one that was last active counts.
        first, second = ({result.task: result for result in reversed(results_of(client, run))} for run in (a, b))
    shared = sorted(first.keys() & second.keys())
    only_a = [task for task in shared if first[task].solved and not second[task].solved]
    only_b = [task for task in shared if second[task].solved and not first[task].solved]
    totals = [RunSummary.of(name, [run[task] for task in shared]) for name, run in ((a, first), (b, second))]
    pairs = [(task, first.get(task), second.get(task)) for task in sorted(first | second)]
    p_value = sign_test(len(only_a), len(only_b))
    comparison = {"a": totals[0], "b": totals[1], "only_a": only_a, "only_b": only_b, "p_value": p_value}
    comparison["tasks"] = [{"task": task, "a": x and _as_json(x), "b": y and _as_json(y)} for task, x, y in pairs]
    rows = [(task, *_cells(x), *_cells(y)) for task, x, y in pairs]
    show(comparison, ("task", "A", "reward", "tokens", "B", "reward", "tokens"), rows)
    if sys.stdout.isatty():
        say(f"\nA is {a}, and B is {b}. Over the {len(shared)} of {len(pairs)} tasks that both have:")
        _show_summaries(totals)
        say(f"\nOnly A solves {len(only_a)}, and only B solves {len(only_b)}. By a sign test, p = {p_value:.2g}.")


def sign_test(wins: int, losses: int) -> float:
    """The chance of a split this uneven, either way, between runs that are equally good."""
    tail = sum(comb(wins + losses, count) for count in range(min(wins, losses) + 1))
    return min(1.0, 2 * tail / (1 << (wins + losses)))


def _show_summaries(summaries: list[RunSummary]) -> None:
    rows = [
        (it.run, it.tasks, it.solved, it.tokens, ", ".join(f"{count} {cause}" for cause, count in it.failures.items()))
        for it in summaries
    ]
    show(summaries, ("run", "tasks", "solved", "tokens", "failures"), rows)


def _as_json(result: TaskResult) -> dict[str, Any]:
    return {"task": result.task, "solved": result.solved} | asdict(result)


def _cells(result: TaskResult | None) -> tuple[object, ...]:
    return (result.cause or "solved", result.reward, result.tokens) if result else (None, None, None)
