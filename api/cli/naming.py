"""Sandboxes on the command line: by any start of their id, with completion."""

from typing import Annotated

import typer

from treesearch import Client, InvalidRequest, NotFound, Sandbox, TreesearchError


def complete(incomplete: str) -> list[tuple[str, str]]:
    try:
        with Client() as client:
            return [(box.id, box.state) for box in client.sandboxes() if box.id.startswith(incomplete)]
    except TreesearchError:
        return []


_HELP = "A sandbox's id, or enough of its start to tell it from the others."
SandboxName = Annotated[str, typer.Argument(help=_HELP, autocompletion=complete)]
SandboxNames = Annotated[list[str], typer.Argument(help=_HELP, autocompletion=complete)]
User = Annotated[str, typer.Option("--user", "-u", help="The account in the sandbox.")]


def find_sandbox(client: Client, prefix: str) -> Sandbox:
    match [box for box in client.sandboxes() if prefix and box.id.startswith(prefix.lower())]:
        case [box]:
            return box
        case []:
            raise NotFound(f"there is no sandbox {prefix!r}; `treesearch ls` lists them")
        case several:
            raise InvalidRequest(f"{prefix!r} could be any of {', '.join(box.id for box in several[:10])}; type more")
