"""treesearch export"""

import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import FileSizeColumn, Progress, SpinnerColumn

from api.cli.common import ApiKey, Url
from treesearch import Client, InvalidRequest
from treesearch.exports import Format
from treesearch.sdk.downloads import replacing

commands = typer.Typer()


@commands.command()
def export(
    tree: Annotated[str, typer.Argument(help="A tree's name or id.")],
    format: Annotated[
        Format | None, typer.Option("--format", "-f", case_sensitive=False, help="By the file's ending, or else jsonl.")
    ] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Standard output unless given.")] = None,
    node: Annotated[str | None, typer.Option(help="For atif: only the path to this node.")] = None,
    min_gap: Annotated[float | None, typer.Option(help="For preferences: the least difference in a pair.")] = None,
    group: Annotated[list[str] | None, typer.Option(help="For advantages: another tree of the same task.")] = None,
    url: Url = None,
    api_key: ApiKey = None,
) -> None:
    """Write a tree as training data, as a graph, or as a page that works offline."""
    output = None if output == Path("-") else output
    format = format or Format.__members__.get(output.suffix[1:].lower() if output else "", Format.jsonl)
    if format == Format.html and output is None and sys.stdout.isatty():
        raise InvalidRequest("a page is of no use on a terminal; name a file with --output")
    notes = Console(stderr=True)
    columns = SpinnerColumn(), "Exporting", FileSizeColumn()
    progress = Progress(*columns, console=notes, transient=True, disable=not (output and notes.is_terminal))
    try:
        with Client(url, api_key) as client, replacing(output) if output else nullcontext(sys.stdout.buffer) as file:
            task = progress.add_task("", total=None)
            counted: Any = SimpleNamespace(write=lambda chunk: progress.advance(task, file.write(chunk)))
            with progress:
                found = client.get_tree(tree)
                written = found.export(format.value, counted, node=node, min_gap=min_gap, group=group or ())
    except BrokenPipeError:
        raise
    except OSError as error:
        raise InvalidRequest(f"cannot write {output or 'the output'}: {error.strerror}") from None
    if not written:
        notes.print(f"The export is empty: {format} come from nodes whose rewards tell them apart.")
