"""treesearch serve"""

import os
import sys
from typing import Annotated

import typer

from api.cli.common import DataDir, Firecracker, Kernel, Monitor
from treesearch.locations import DEFAULT_PORT

commands = typer.Typer()


@commands.command()
def serve(
    data_dir: DataDir = None,
    host: Annotated[str, typer.Option(envvar="TREESEARCH_HOST", help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(envvar="TREESEARCH_PORT", help="0 picks a free one.")] = DEFAULT_PORT,
    monitor: Monitor = None,
    kernel: Kernel = None,
    firecracker: Firecracker = None,
) -> None:
    """Run a server. Every other setting is a TREESEARCH_* variable."""
    from api import server
    from api.keys import Access

    settings = server.load_settings(
        data_dir=data_dir,
        host=host,
        port=port,
        monitor=monitor and monitor.value,
        kernel=kernel,
        firecracker=firecracker,
    )

    def announce(url: str, key: str) -> None:
        source = "TREESEARCH_API_KEY" if os.environ.get("TREESEARCH_API_KEY") else settings.data_dir / "api-key"
        print(f"Serving {settings.data_dir} at {url}\nThe key is in {source}. The API is described at {url}/docs")
        token = Access("key", False, key.encode()).token("link")
        print(f"To browse your trees, open this link within an hour: {url}/#token={token}")
        sys.stdout.flush()

    server.run(settings, announce)
