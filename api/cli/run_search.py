"""Searching a folder of tasks as one run."""

import sys
from collections import Counter
from concurrent.futures import FIRST_COMPLETED, Future, wait
from itertools import islice
from pathlib import Path

from rich.progress import MofNCompleteColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from api.cli.output import console, say
from api.cli.runs import RunSummary, record_not_started, record_outcome
from api.cli.task_search import SearchConfig, TaskSearch, cause_of, why_unsolved
from treesearch import Client, Conflict, InvalidRequest, Task, Tree, Unreachable
from treesearch.algorithms.jobs import in_background
from treesearch.display import brief, plain, plural
from treesearch.models.conversations import storable
from treesearch.models.runs import TaskResult, result_of

_MAX_ENDPOINT_FAULTS_IN_A_ROW = 3
_MAX_LISTED = 8


class RunSearch:
    def __init__(self, client: Client, config: SearchConfig, name: str) -> None:
        self._client, self._config, self._name = client, config, name
        self._searches: dict[str, TaskSearch] = {}
        self._stopped = False
        columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), MofNCompleteColumn()
        self._progress = Progress(
            *columns, TimeElapsedColumn(), console=console, transient=True, disable=not sys.stdout.isatty()
        )

    def search(self, folders: dict[str, Path], jobs: int) -> list[TaskResult]:
        """Only the endpoint or the server can stop it, since no task would do better than the last."""
        waiting, running, results = iter(folders.items()), set[Future[TaskResult]](), list[TaskResult]()
        total = self._progress.add_task(self._name, total=len(folders))
        try:
            with self._progress:
                while len(results) < len(folders):
                    running |= {in_background(self._search_one, *task) for task in islice(waiting, jobs - len(running))}
                    done, running = wait(running, return_when=FIRST_COMPLETED)
                    for job in done:
                        results.append(result := job.result())
                        self._progress.advance(total)
                        say(f"[{len(results)}/{len(folders)}] {_line(result)}", "green" if result.solved else "")
                    last = results[-_MAX_ENDPOINT_FAULTS_IN_A_ROW:]
                    if sum(result.cause == "endpoint" for result in last) == _MAX_ENDPOINT_FAULTS_IN_A_ROW:
                        raise Unreachable(f"{last[-1].detail}. The run is kept; run the same command to go on")
        finally:
            self._stopped = True
            for search in self._searches.copy().values():
                search.stop()
        return results

    def _search_one(self, name: str, folder: Path) -> TaskResult:
        row = self._progress.add_task(name, total=self._config.budget["nodes"])
        task, tree, cause = None, None, "invalid_task"
        try:
            task = Task(folder, **self._config.task_options)
            if task.unsupported:
                cause = "unsupported"
                raise InvalidRequest("; ".join(task.unsupported))
            cause = "build_failed"

            def on_log(line: str) -> None:
                self._progress.update(row, description=plain(f"{name}: {brief(line)}").plain)

            tree = self._config.open_tree(self._client, task, f"{self._name}/{name}", self._name, on_log)
            self._progress.update(row, description=name)
            if self._config.passes_untouched(task, tree):
                return record_outcome(tree, None)
            start = self._config.start(task, tree)
            self._searches[name] = TaskSearch(self._config, task, tree, start, lambda _: self._progress.advance(row))
            if self._stopped:
                return result_of(tree)
            record_outcome(tree, None)
            outcome = self._searches[name].run()
            if outcome.reason in ("goal", "stopped"):
                return result_of(tree)
            return record_outcome(tree, *why_unsolved(outcome))
        except Exception as error:  # Whatever one task does, the others go on.
            if self._stopped:
                raise
            return self._failed(name, task, tree, cause, error)
        finally:
            self._searches.pop(name, None)
            self._progress.remove_task(row)

    def _failed(self, name: str, task: Task | None, tree: Tree | None, cause: str, error: Exception) -> TaskResult:
        """If it is the server that failed, recording this fails too, which ends the run."""
        if tree:
            return record_outcome(tree, cause_of(error), str(error))
        cause = "task_changed" if type(error) is Conflict else cause
        if type(error) is InvalidRequest and error.message.startswith("Dockerfile line "):  # Refused, and never tried.
            cause = "unsupported"
        offline = bool(task and task.offline and not task.unsupported)
        return record_not_started(self._client, self._name, name, cause, str(error), offline)


def task_names(path: Path, folders: list[Path]) -> dict[str, Path]:
    """By the folder's name, so that runs can be compared wherever their tasks lie, or by its path if that is shared."""
    uses, top = Counter(folder.name for folder in folders), path.expanduser().resolve()
    return {storable(it.name if uses[it.name] == 1 else str(it.relative_to(top))): it for it in folders}


def report(name: str, results: list[TaskResult]) -> None:
    summary = RunSummary.of(name, results)
    solved = f"{summary.solved} of {plural(summary.tasks, 'task')} solved"
    say(f"\nRun {name}: {solved}, with {summary.tokens} tokens.", "bold")
    for cause, count in summary.failures.items():
        tasks = sorted(result.task for result in results if result.cause == cause)
        say(f"  {count:>4}  {cause}: {', '.join(tasks[:_MAX_LISTED])}{', …' * (count > _MAX_LISTED)}")
    if offline := sum(result.offline and not result.solved for result in results):
        say(f"{offline} of the failures would have a network under Harbor, and had none; --network allows it.")


def _line(result: TaskResult) -> str:
    spent = f" ({plural(result.nodes, 'node')}, {result.tokens} tokens)" if result.tree else ""
    if result.solved:
        return f"{result.task}: solved{spent}"
    return f"{result.task}: {result.cause}{spent}: {brief(result.detail, 400)}"
