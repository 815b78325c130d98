"""What commands print: tables on a terminal, JSON in a pipe."""

import json
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import typer
from pydantic_core import to_jsonable_python
from rich.console import Console
from rich.progress import Progress, ProgressColumn, SpinnerColumn
from rich.table import Table
from rich.text import Text

from treesearch.display import plain, score

console = Console(highlight=False)
stderr = Console(stderr=True, highlight=False, soft_wrap=True)


def show(data: Any, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    if not sys.stdout.isatty():
        return print_json(data)
    print_table(columns, rows)


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=None, header_style="bold", pad_edge=False)
    for column in columns:
        table.add_column(column, overflow="fold", no_wrap=column in ("id", "node", "sandbox"))
    for row in rows:
        table.add_row(*(plain(score(cell) if isinstance(cell, float) else cell) for cell in row))
    console.print(table)


def print_json(data: Any) -> None:
    print(json.dumps(to_jsonable_python(data), indent=2))


def say(text: str = "", style: str = "") -> None:
    console.print(plain(text), style=style, soft_wrap=True)


def note(text: str) -> None:
    """On standard error, so that it stays out of a pipe."""
    stderr.print(plain(text))


def confirm(question: str) -> None:
    """Anything but yes ends the command."""
    typer.confirm(plain(question).plain, abort=True, err=True)


def print_error(message: str) -> None:
    stderr.print(Text("error: ", style="bold red") + plain(message))


def warn(message: str) -> None:
    stderr.print(Text("warning: ", style="bold yellow") + plain(message))


def progress_bar(*columns: ProgressColumn | str, visible: bool = True) -> Progress:
    shown = visible and stderr.is_terminal
    return Progress(SpinnerColumn(), *columns, console=stderr, transient=True, disable=not shown)
