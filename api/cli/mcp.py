"""`treesearch mcp`: a sandbox for an assistant."""

from functools import partial
from importlib.util import find_spec
from typing import Annotated

import typer

from api.cli.connect import ServerOptions
from api.cli.options import Commands, MonitorOptions, Runtime
from treesearch import InvalidRequest

commands = Commands()


@commands.command()
def mcp(
    server: ServerOptions,
    vm: MonitorOptions,
    tree: Annotated[
        str | None, typer.Option(help="Keep the work in the tree of this name, and go on from where it was left.")
    ] = None,
    template: Annotated[str | None, typer.Option(help="What a new tree starts from; base unless given.")] = None,
    runtime: Runtime = None,
    network: Annotated[bool, typer.Option("--network", help="Let the sandbox reach the internet.")] = False,
) -> None:
    """Give an assistant a sandbox, over the Model Context Protocol on standard input and output."""
    if not find_spec("mcp"):
        raise InvalidRequest("this command needs the MCP SDK; install treesearch with its `mcp` extra")
    from treesearch.adapters.mcp.server import serve
    from treesearch.adapters.mcp.workspace import WorkspaceOptions

    serve(partial(server.connect, vm, network, make=True), WorkspaceOptions(tree, template, runtime, network))
