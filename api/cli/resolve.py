"""Naming things on the command line: a sandbox by any start of its id, and a root by its tree's name."""

from typing import Annotated

import typer

from treesearch import Client, InvalidRequest, Node, NotFound, Sandbox, TreesearchError


def complete(incomplete: str) -> list[tuple[str, str]]:
    try:
        with Client() as client:
            return [(box.id, box.state) for box in client.sandboxes() if box.id.startswith(incomplete)]
    except TreesearchError:
        return []


_HELP = "A sandbox's id, or enough of its start to tell it from the others."
SandboxName = Annotated[str, typer.Argument(help=_HELP, autocompletion=complete)]
SandboxNames = Annotated[list[str], typer.Argument(help=_HELP, autocompletion=complete)]
NodeName = Annotated[str, typer.Argument(metavar="NODE", help="A node's id, or a tree's name for its root.")]
User = Annotated[str, typer.Option("--user", "-u", help="The account in the sandbox.")]


def find_node(client: Client, name: str) -> Node:
    try:
        return client.node(name)
    except NotFound:
        try:
            return client.get_tree(name).root
        except NotFound:
            raise NotFound(f"there is no node or tree {name!r}; `treesearch tree` lists the trees") from None


def find_sandbox(client: Client, prefix: str) -> Sandbox:
    match [box for box in client.sandboxes() if prefix and box.id.startswith(prefix.lower())]:
        case [box]:
            return box
        case []:
            raise NotFound(f"there is no sandbox {prefix!r}; `treesearch ls` lists them")
        case several:
            raise InvalidRequest(f"{prefix!r} could be any of {', '.join(box.id for box in several[:10])}; type more")
