"""The command line. It imports the server only where a command needs it, so the client commands also run on macOS."""

import gc
import sys
from importlib import import_module
from importlib.metadata import version
from typing import Annotated

import typer

from api.cli.output import print_error
from treesearch.errors import TreesearchError

app = typer.Typer(
    help="Tree search for AI agents over copy-on-write microVM forks.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
# The modules that have commands, in the order of the help.
_ON_HOSTS = "serve", "demo", "doctor", "maintenance", "hosts", "projects"
_ON_TREES = "nodes", "transcript", "delete", "search", "runs", "regrade", "tasks", "export"
_OTHERS = "connect", "sandboxes", "templates", "archives", "mcp"
for name in _ON_HOSTS + _ON_TREES + _OTHERS:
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
