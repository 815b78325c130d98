"""treesearch delete"""

import sys
from pathlib import Path
from typing import Annotated

import typer

from api.cli.connect import ServerOptions
from api.cli.maintenance import image_bytes
from api.cli.options import ApiKey, Url, Yes
from api.cli.output import confirm, show, stderr
from api.cli.runs import records_of
from treesearch import Client, Conflict, InvalidRequest, TreeRecord
from treesearch.display import plural, size

commands = typer.Typer()

_MAX_NAMED = 5


@commands.command()
def delete(
    trees: Annotated[list[str] | None, typer.Argument(metavar="TREE...", help="Their names or ids.")] = None,
    run: Annotated[str | None, typer.Option(help="Every tree of this run.")] = None,
    yes: Yes = False,
    url: Url = None,
    api_key: ApiKey = None,
    data_dir: Annotated[Path | None, typer.Option(help="In this data directory, with a server if need be.")] = None,
) -> None:
    """Delete trees or a run for good: their records, and their pinned nodes and snapshots too."""
    if bool(trees) == (run is not None):
        raise InvalidRequest("name some trees, or else give --run; `treesearch rm` deletes sandboxes")
    # A run is where `treesearch search` left it.
    with ServerOptions(url, api_key, data_dir).connect() if not trees or data_dir else Client(url, api_key) as client:
        # All are found before any is deleted, so that a typo in one leaves all as they were.
        named = list(dict.fromkeys(map(client.get_tree, trees or ())))
        doomed: list[TreeRecord] = [*named] or records_of(client, str(run))
        _require_unused(client, doomed)
        if not yes and sys.stdin and sys.stdin.isatty():
            confirm(f"Delete {_described(doomed)} for good?")
        images = image_bytes(client)
        with stderr.status("Deleting"):
            deleted = [tree.delete() for tree in named] or [client.delete_run(str(run))]
        images = max(0, images - image_bytes(client))
    nodes, freed = sum(each.nodes for each in deleted), sum(each.bytes_freed for each in deleted)
    data = {"trees": [tree.name for tree in doomed], "nodes": nodes, "bytes_freed": freed, "image_bytes_freed": images}
    show(data, ["trees", "nodes", "freed", "memory images freed"], [(len(doomed), nodes, size(freed), size(images))])


def _require_unused(client: Client, trees: list[TreeRecord]) -> None:
    names = {tree.id: tree.name for tree in trees}
    if used := [box for box in client.sandboxes() if box.tree in names]:
        fix = f"treesearch rm {' '.join(box.id for box in used)}"
        raise Conflict(f"tree {names[used[0].tree]!r} has sandboxes, so nothing was deleted; first run `{fix}`")


def _described(trees: list[TreeRecord]) -> str:
    names = ", ".join(repr(tree.name) for tree in trees[:_MAX_NAMED])
    others = f" and {plural(len(trees) - _MAX_NAMED, 'more tree')}" if trees[_MAX_NAMED:] else ""
    nodes, stored = sum(tree.spent.nodes + 1 for tree in trees), sum(tree.spent.bytes for tree in trees)
    return f"{names}{others} ({plural(nodes, 'node')}, {size(stored)})"
