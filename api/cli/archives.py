"""treesearch save, load and save-image"""

from pathlib import Path
from typing import Annotated

import typer
from rich.progress import open as open_with_progress

from api.cli.options import Commands, NodeName, find_node
from api.cli.output import show, stderr
from treesearch import Client
from treesearch.display import size

commands = Commands()

Output = Annotated[Path, typer.Argument(dir_okay=False, help="The file to write. It appears only when it is whole.")]


@commands.command()
def save(client: Client, tree: Annotated[str, typer.Argument(help="Its name or id.")], file: Output) -> None:
    """Write a tree, with its template and every snapshot, as one file."""
    with stderr.status("Saving"):
        client.get_tree(tree).save(file)
    _show_written(file)


@commands.command()
def load(
    client: Client,
    file: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="What `treesearch save` wrote.")],
    name: Annotated[str | None, typer.Option(help="A name in place of the one that it was saved with.")] = None,
) -> None:
    """Add a saved tree to a server."""
    with open_with_progress(file, "rb", description="Loading", console=stderr, transient=True) as source:
        tree = client.load_tree(source, name)
    loaded = {"id": tree.id, "name": tree.name, "root": tree.root.id}
    show(loaded, list(loaded), [list(loaded.values())])


@commands.command()
def save_image(client: Client, node: NodeName, file: Output) -> None:
    """Write a node's disk as an overlaybd image: an OCI layout in a tar."""
    with stderr.status("Saving"):
        find_node(client, node).save_image(file)
    _show_written(file)


def _show_written(file: Path) -> None:
    written = file.stat().st_size
    show({"file": str(file), "bytes": written}, ["file", "size"], [(file, size(written))])
