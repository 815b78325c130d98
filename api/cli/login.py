"""treesearch login"""

import sys
from typing import Annotated

import typer

from treesearch import Client
from treesearch.locations import save_login

commands = typer.Typer()


@commands.command()
def login(
    url: Annotated[str, typer.Argument(help="The server's address.")],
    api_key: Annotated[
        str,
        typer.Option(envvar="TREESEARCH_API_KEY", prompt="API key", hide_input=True, help="Asked for unless given."),
    ],
) -> None:
    """Check a server's address and key, and save them for the commands and the SDK."""
    with Client(url if "://" in url else f"http://{url}", api_key) as client:
        client.server()
    print(f"Saved in {save_login(client.url, client.api_key)}", file=sys.stderr)
