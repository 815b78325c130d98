"""treesearch export"""

import sys
from collections.abc import Callable
from contextlib import nullcontext
from enum import StrEnum
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Annotated, Any
from urllib.parse import quote

import typer
from rich.progress import FileSizeColumn

from api.cli.connect import ServerOptions
from api.cli.options import ApiKey, Url, find_node
from api.cli.output import note, progress_bar
from api.cli.runs import trees_of
from treesearch import Client, InvalidRequest, Tree
from treesearch.exports import Format
from treesearch.local_files import atomic_write
from treesearch.sdk.handle import given

commands = typer.Typer()

if TYPE_CHECKING:
    _Choice = StrEnum
else:
    _Choice = StrEnum("Format", [*Format.__members__, "samples", "parquet"])
_WHOLE_FILES = Format.graphml, Format.dot, Format.html
_SAMPLES = {"samples": "jsonl", "parquet": "parquet"}
"""The SDK works these out, and the server writes the others."""


@commands.command()
def export(
    tree: Annotated[str | None, typer.Argument(help="A tree's name or id.")] = None,
    format: Annotated[
        _Choice | None,
        typer.Option("--format", "-f", case_sensitive=False, help="By the file's ending, or jsonl."),
    ] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Standard output unless given.")] = None,
    node: Annotated[
        str | None, typer.Option(help="Only the path to this node. Not for formats that compare branches.")
    ] = None,
    min_gap: Annotated[float | None, typer.Option(help="For preferences: the least difference in a pair.")] = None,
    group: Annotated[
        list[str] | None, typer.Option(help="For advantages or samples: another tree of the same task.")
    ] = None,
    run: Annotated[str | None, typer.Option(help="Every tree of this run. Graphs and pages go into a folder.")] = None,
    score: Annotated[str | None, typer.Option(help="One of the nodes' scores, to use in place of the reward.")] = None,
    advantage: Annotated[
        str | None, typer.Option(help="For samples: grpo, which is the default, tree_grpo, treerl, bpo or gigpo.")
    ] = None,
    shared_prefix: Annotated[
        str | None, typer.Option(help="For samples: unmask a shared step once, which is the default, or in each row.")
    ] = None,
    gamma: Annotated[float | None, typer.Option(help="For samples: GiGPO's discount, 1 unless given.")] = None,
    url: Url = None,
    api_key: ApiKey = None,
    data_dir: Annotated[Path | None, typer.Option(help="Read this data directory, with a server if need be.")] = None,
) -> None:
    """Write a tree or a run as training data, as a graph, or as a page that works offline."""
    output = None if output == Path("-") else output
    ending = output.suffix[1:].lower() if output else ""
    format = format or _Choice.__members__.get(ending, _Choice("jsonl"))
    sampling = given(advantage=advantage, shared_prefix=shared_prefix, gamma=gamma)
    if format in _SAMPLES and (node or min_gap is not None):
        raise InvalidRequest("--node and --min-gap are not options of samples")
    if format not in _SAMPLES and sampling:
        raise InvalidRequest(f"--advantage, --shared-prefix and --gamma are options of samples, not of {format}")
    if (tree is None) == (run is None) or (run is not None and (node or group)):
        raise InvalidRequest("give a tree, or else --run; --node and --group are for one tree")
    if (into_folder := run is not None and format in _WHOLE_FILES) and output is None:
        raise InvalidRequest(f"a run has one {format} file for each task; name a folder with --output")
    if format in ("html", "parquet") and output is None and sys.stdout.isatty():
        what = "a page" if format == "html" else "Parquet"
        raise InvalidRequest(f"{what} is of no use on a terminal; name a file with --output")
    progress = progress_bar("Exporting", FileSizeColumn(), visible=output is not None)
    task = progress.add_task("", total=None)

    def write(trees: list[Tree], to: Path | None) -> int:
        with atomic_write(to) if to else nullcontext(sys.stdout.buffer) as file:
            counted: Any = SimpleNamespace(write=lambda chunk: progress.advance(task, file.write(chunk)))
            options: dict[str, Any] = {"node": node, "min_gap": min_gap, "group": group or (), "score": score}
            return sum(each.export(format.value, counted, **options) for each in trees)

    try:
        # A run is where `treesearch search` left it.
        opening = ServerOptions(url, api_key, data_dir).connect() if run or data_dir else Client(url, api_key)
        with opening as client, progress:
            trees = [client.get_tree(tree)] if tree is not None else trees_of(client, str(run))
            node = node and find_node(client, node).id
            if run and (score or format == Format.atif):  # A task in which no step was taken is no episode.
                trees = [each for each in trees if each.spent.nodes]
            if format in _SAMPLES:
                sampling |= {"format": "parquet" if ending == "parquet" else _SAMPLES[format], "score": score}
                trees += map(client.get_tree, group or ())
                for each in trees if group else ():
                    each.metadata["group"] = trees[0].id  # In our copy only.
                written = client.export_samples(trees, output or sys.stdout.buffer, **sampling)
            else:
                written = _into_folder(trees, output, format, write) if into_folder and output else write(trees, output)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise InvalidRequest(f"cannot write {output or 'the output'}: {error.strerror}") from None
    if not written:
        source = "steps" if format in _SAMPLES else "nodes whose rewards tell them apart"
        note(f"The export is empty: {'samples' if format in _SAMPLES else format} come from {source}.")


def _into_folder(trees: list[Tree], folder: Path, format: str, write: Callable[[list[Tree], Path], int]) -> int:
    folder.expanduser().mkdir(parents=True, exist_ok=True)
    names = (quote(tree.name.removeprefix(f"{tree.metadata['run']}/"), safe=" ")[:240] for tree in trees)
    return sum(write([tree], folder / f"{name}.{format}") for tree, name in zip(trees, names, strict=True))
