"""treesearch serve"""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from api.cli.connect import is_data_dir
from api.cli.options import Accelerator, DataDir, Firecracker, Kernel, Monitor, VmOptions
from api.start_up import without_collection
from treesearch.locations import DEFAULT_PORT
from treesearch.models.fields import RuntimeName

commands = typer.Typer()


@commands.command()
def serve(
    data_dir: DataDir = None,
    host: Annotated[str | None, typer.Option(envvar="TREESEARCH_HOST", help="127.0.0.1 unless given.")] = None,
    port: Annotated[int | None, typer.Option(envvar="TREESEARCH_PORT", help=f"{DEFAULT_PORT}; 0 picks one.")] = None,
    runtime: Annotated[
        RuntimeName | None,
        typer.Option(envvar="TREESEARCH_RUNTIME", case_sensitive=False, help="For new trees; vm unless given."),
    ] = None,
    monitor: Monitor = None,
    accelerator: Accelerator = None,
    kernel: Kernel = None,
    firecracker: Firecracker = None,
    network: Annotated[bool, typer.Option("--network", help="Let trees and sandboxes ask for a network.")] = False,
    ray: Annotated[
        str | None,
        typer.Option(envvar="TREESEARCH_RAY", metavar="ADDRESS", help="Be the API server of this Ray cluster."),
    ] = None,
    config: Annotated[Path | None, typer.Option(envvar="TREESEARCH_CONFIG", help="A TOML file of settings.")] = None,
) -> None:
    """Run a server. Every other setting is a TREESEARCH_* variable, or a line in --config."""
    with without_collection():
        from api import server
        from api.config import load_settings
        from api.middleware.keys import Access

    vm = asdict(VmOptions(monitor, accelerator, kernel, firecracker)) | {"runtime": runtime}
    settings = load_settings(config, data_dir=data_dir, host=host, port=port, network=network or None, ray=ray, **vm)

    is_new = not is_data_dir(settings.data_dir)

    def announce(url: str, key: str) -> None:
        source = "the api_key setting" if settings.api_key else settings.data_dir / "api-key"
        print(f"Serving {settings.data_dir} at {url}\nThe key is in {source}. The API is described at {url}/docs")
        token = Access("key", False, key.encode()).token("link")
        if settings.runtime == "gvisor":
            print("New trees run on gVisor. Templates are still built in VMs.")
        print(f"To browse your trees, open this link within an hour: {url}/#token={token}")
        if is_new:
            print("This is a new data directory.")
        sys.stdout.flush()

    server.run(settings, announce)
