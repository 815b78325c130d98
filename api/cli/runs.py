"""treesearch runs, and treesearch compare"""

import sys
from dataclasses import asdict
from math import comb
from typing import Annotated, Any

import typer

from api.cli.connect import ServerOptions
from api.cli.options import Commands
from api.cli.output import say, show
from api.cli.run_results import RunSummary, TaskResult, results_by_run, results_of
from treesearch.display import brief

commands = Commands()


@commands.command()
def runs(
    server: ServerOptions, run: Annotated[str | None, typer.Argument(help="List this run's tasks.")] = None
) -> None:
    """List the runs, with their solved tasks, tokens and failures by cause."""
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
        first, second = ({result.task: result for result in results_of(client, run)} for run in (a, b))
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
        say()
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
