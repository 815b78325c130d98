"""treesearch regrade"""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.progress import TextColumn, TimeElapsedColumn

from api.cli.connect import ServerOptions
from api.cli.options import Clean, Commands, MonitorOptions
from api.cli.output import print_error, progress_bar, say, show
from api.cli.run_search import task_names
from api.cli.runs import trees_of
from treesearch import InvalidRequest, Node, Regraded, Task, Tree, TreesearchError
from treesearch.display import brief
from treesearch.sdk.handle import given

commands = Commands()

_TASK_OPTIONS = {"network", "template", "clean", "ports", "agent_template"}


@commands.command()
def regrade(
    server: ServerOptions,
    vm: MonitorOptions,
    tree: Annotated[str | None, typer.Argument(help="A tree's name or id.")] = None,
    task: Annotated[
        Path | None, typer.Argument(metavar="TASK", help="Whose tests to run; the one that was searched unless given.")
    ] = None,
    run: Annotated[str | None, typer.Option(help="Regrade every tree of this run.")] = None,
    tasks: Annotated[Path | None, typer.Option(help="With --run: the folder of tasks, if it has moved.")] = None,
    name: Annotated[str, typer.Option(help="Store the result as this score, and keep the reward.")] = "reward",
    clean: Clean = None,
    port: Annotated[list[int] | None, typer.Option(help="Grade in a fresh machine that reaches this port.")] = None,
    parallel: Annotated[int, typer.Option(min=1, max=256, help="Nodes to grade at once.")] = 4,
    network: Annotated[bool, typer.Option("--network", help="For trees that were searched with it.")] = False,
) -> None:
    """Score a tree or a run anew with a task's tests, and say which nodes could not be scored."""
    if (tree is None) == (run is None) or (tasks and not run):
        raise InvalidRequest("give a tree and perhaps its task, or else --run and perhaps --tasks")
    folders, options = task_names(tasks, Task.find(tasks)) if tasks else {}, given(clean=clean, ports=port)
    reports, failures = list[dict[str, Any]](), list[str]()
    progress = progress_bar(TextColumn("{task.completed:.0f} nodes graded"), TimeElapsedColumn())
    with server.connect(vm, network) as client, progress:
        row = progress.add_task("", total=None)
        for each in trees_of(client, run) if run else [client.get_tree(str(tree))]:
            try:
                found = _task(each, task or folders.get(str(each.metadata.get("task"))), options)
                done = _regrade(each, found, name, parallel, lambda node: progress.advance(row))
            except TreesearchError as error:
                failures.append(f"{each.name} is left as it was: {error}")
                continue
            faults = {node: error.message for node, error in done.faults.items()}
            reports.append({"tree": each.name, "scored": len(done.scored), "pruned": done.pruned, "faults": faults})
    _show(reports)
    for failure in failures:
        print_error(failure)
    raise typer.Exit(int(bool(failures) or any(report["faults"] for report in reports)))


def _task(tree: Tree, folder: Path | None, options: dict[str, Any]) -> Task:
    if not isinstance(path := folder or tree.metadata.get("task_path"), str | Path):
        raise InvalidRequest("it does not say where its task is; give the task's folder after the tree's name")
    searched = found if isinstance(found := tree.metadata.get("task_options"), dict) else {}
    return Task(path, **{key: searched[key] for key in searched.keys() & _TASK_OPTIONS} | options)


def _regrade(tree: Tree, task: Task, name: str, parallel: int, on_node: Callable[[Node], object]) -> Regraded:
    if tree.root.state == "ready" and tree.root.id == tree.origin:
        task.baseline(tree)  # Tests that cannot run would turn every score into a 0.
    scorer = partial(task.scorer, goal=tree.metadata.get("goal", 1))
    done = tree.regrade(scorer, name, parallel=parallel, on_node=on_node)
    if name == "reward" and "task_digest" in tree.metadata and task._is_start_of(tree):
        tree.update(metadata={"task_digest": task.digest(), "task_path": str(task.folder)})  # So a search can go on.
    return done


def _show(reports: list[dict[str, Any]]) -> None:
    rows = [(it["tree"], it["scored"], len(it["pruned"]), len(it["faults"])) for it in reports]
    show(reports, ("tree", "scored", "pruned", "faults"), rows)
    for report in reports if sys.stdout.isatty() else ():
        if report["pruned"]:
            say(f"Pruned in {report['tree']}, so not scored: {' '.join(report['pruned'])}")
        for node, message in report["faults"].items():
            say(f"Node {node} has no score: {brief(message, 300)}")
