"""The command line. It imports the server only where a command needs it, so the client commands also run on macOS."""

import gc
import sys
from importlib import import_module
from importlib.metadata import version
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from api.cli.output import print_error
from treesearch.errors import TreesearchError

_JOBS = {
    "Set up and serve": "demo setup doctor serve login",
    "Search tasks": "task search runs compare regrade",
    "Work on a tree": "tree transcript diff expand branch rollback prune delete",
    "Take results out": "export share save load save-image",
    "Use sandboxes": "start attach exec ls upload download fork snapshot pause resume timeout rm mcp",
    "Make templates": "pull build template",
    "Look after a server": "df gc check project key hosts drain undrain bench",
}


class _GroupedByJob(TyperGroup):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        jobs = {name: job for job, names in _JOBS.items() for name in names.split()}
        self.commands = {name: self.commands[name] for name in sorted(self.commands, key=[*jobs].index)}
        for name, job in jobs.items():
            setattr(self.commands[name], "rich_help_panel", job)  # noqa: B010


app = typer.Typer(
    cls=_GroupedByJob,
    help="Tree search for AI agents over copy-on-write microVM forks.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_MODULES = """archives connect delete demo doctor export hosts maintenance mcp nodes projects regrade runs sandboxes
    search serve tasks templates transcript"""
for name in _MODULES.split():
    app.add_typer(import_module(f"api.cli.{name}").commands)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"treesearch {version('treesearch')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version, and exit.")
    ] = False,
) -> None:
    pass


def main() -> None:
    gc.freeze()  # Or a short command spends a sixth of its time collecting, at exit, what was imported.
    try:
        app()
    except TreesearchError as error:
        print_error(str(error))
        sys.exit(1)
