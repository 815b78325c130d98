"""treesearch task check"""

import signal
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from threading import Event
from typing import Annotated

import typer
from rich.progress import MofNCompleteColumn, TextColumn, TimeElapsedColumn

from api.cli.connect import ServerOptions
from api.cli.options import Clean, Commands, MonitorOptions, Runtime
from api.cli.output import note, progress_bar, show
from api.cli.run_search import task_names
from treesearch import Cancelled, InvalidRequest, NotFound, Task, TaskCheck
from treesearch.display import brief, plain

commands = Commands()
task = Commands(help="Work with tasks in Harbor's layout.", no_args_is_help=True)
commands.add_typer(task, name="task")


@task.command()
def check(
    server: ServerOptions,
    vm: MonitorOptions,
    path: Annotated[Path, typer.Argument(metavar="PATH", help="A task, or a folder of them.")],
    jobs: Annotated[int, typer.Option(min=1, max=256, help="Tasks to check at once.")] = 1,
    network: Annotated[bool, typer.Option("--network", help="Give each task the network that it asks for.")] = False,
    template: Annotated[str | None, typer.Option(help="Use this in place of each task's environment.")] = None,
    clean: Clean = None,
    runtime: Runtime = None,
) -> None:
    """Check that each task's tests fail untouched, and pass after its solution. Exits 0 if all are ok."""
    folders, found, stopping = Task.find(path), dict[Path, TaskCheck](), Event()
    names = {folder: name for name, folder in task_names(path, folders).items()}
    progress = progress_bar(MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False))
    bar = progress.add_task("", total=len(folders))

    def check_one(folder: Path) -> None:
        def log(line: str) -> None:
            if stopping.is_set():
                raise Cancelled("stopped")
            progress.update(bar, description=plain(brief(f"{names[folder]}: {line}")).plain)

        try:
            subject = Task(folder, network=network, template=template, clean=clean or (), runtime=runtime)
            result = subject.check(client, log)
        except (InvalidRequest, NotFound, OSError, ValueError) as error:
            result = TaskCheck(task="", verdict="unsupported", reason=str(error))
        if not stopping.is_set():
            found[folder] = result.model_copy(update={"task": names[folder]})
            progress.advance(bar)
            note(f"{len(found)}/{len(folders)} {names[folder]}: {result.verdict}")

    with server.connect(vm, network, make=True) as client:
        pool = ThreadPoolExecutor(jobs)
        try:
            with progress:
                for done in as_completed([pool.submit(check_one, folder) for folder in folders]):
                    done.result()
        except KeyboardInterrupt:
            note("Stopping once the running steps end, to remove their trees. Ctrl-C again stops at once.")
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            raise typer.Exit(130) from None
        finally:
            stopping.set()
            if results := [found[folder] for folder in folders if folder in found]:
                show(results, list(TaskCheck.model_fields), ([*each.model_dump().values()] for each in results))
                sys.stdout.flush()
            pool.shutdown(cancel_futures=True)
    counts = Counter(each.verdict for each in results)
    note(", ".join(f"{count} {verdict}" for verdict, count in counts.most_common()))
    raise typer.Exit(0 if set(counts) == {"ok"} else 1)
