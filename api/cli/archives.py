"""treesearch save, load and save-image"""

from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import open as open_with_progress

from api.cli.output import ApiKey, Url, show
from api.cli.resolve import NodeName, find_node
from treesearch import Client
from treesearch.display import size

commands = typer.Typer()

Output = Annotated[Path, typer.Argument(dir_okay=False, help="The file to write. It appears only when it is whole.")]


@commands.command()
def save(
    tree: Annotated[str, typer.Argument(help="Its name or id.")], file: Output, url: Url = None, api_key: ApiKey = None
) -> None:
    """Write a tree, with its template and every snapshot, as one file."""
    with Client(url, api_key) as client, Console(stderr=True).status("Saving"):
        client.get_tree(tree).save(file)
    _show_written(file)


@commands.command()
def load(
    file: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="What `treesearch save` wrote.")],
    name: Annotated[str | None, typer.Option(help="A name in place of the one that it was saved with.")] = None,
    url: Url = None,
    api_key: ApiKey = None,
) -> None:
    """Add a saved tree to a server."""
    progress = open_with_progress(file, "rb", description="Loading", console=Console(stderr=True), transient=True)
    with Client(url, api_key) as client, progress as source:
        tree = client.load_tree(source, name)
    loaded = {"id": tree.id, "name": tree.name, "root": tree.root.id}
    show(loaded, list(loaded), [list(loaded.values())])


@commands.command()
def save_image(node: NodeName, file: Output, url: Url = None, api_key: ApiKey = None) -> None:
    """Write a node's disk as an overlaybd image: an OCI layout in a tar."""
    with Client(url, api_key) as client, Console(stderr=True).status("Saving"):
        find_node(client, node).save_image(file)
    _show_written(file)


def _show_written(file: Path) -> None:
    written = file.stat().st_size
    show({"file": str(file), "bytes": written}, ["file", "size"], [(file, size(written))])
