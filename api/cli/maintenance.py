"""treesearch check, treesearch gc"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, TypeVar

import typer

from api.cli.connect import ServerOptions, server_using
from api.cli.options import ApiKey, DataDir, Url
from api.cli.output import show, stderr
from treesearch import Client, Conflict, NotFound
from treesearch.display import brief, size

if TYPE_CHECKING:
    from treesearch.collector import Collector

T = TypeVar("T")
commands = typer.Typer()


@commands.command()
def check(data_dir: DataDir = None, url: Url = None, api_key: ApiKey = None) -> None:
    """Hash everything that any node needs, and name the nodes that damage affects."""
    with stderr.status("Checking"):
        report = _maintain(ServerOptions(url, api_key, data_dir), Client.check, lambda collector: collector.check())
    if report.problems:
        rows = [(each.message, brief(" ".join(each.nodes), 200)) for each in report.problems]
        show(report, ["problem", "affects"], rows)
        raise typer.Exit(1)
    show(report, ["nodes", "blobs", "size", "problems"], [(report.nodes, report.blobs, size(report.bytes), "none")])


@commands.command()
def gc(data_dir: DataDir = None, url: Url = None, api_key: ApiKey = None) -> None:
    """Free every blob that nothing needs."""
    with stderr.status("Collecting"):
        freed = _maintain(ServerOptions(url, api_key, data_dir), Client.gc, lambda collector: collector.collect())
    show({"bytes_freed": freed}, ["freed"], [(size(freed),)])


def _maintain(server: ServerOptions, served: Callable[[Client], T], direct: Callable[["Collector"], Awaitable[T]]) -> T:
    """Work on the data directory itself, or through the server that is using it."""
    if server.url and not server.data_dir:
        with Client(server.url, server.api_key) as client:
            return served(client)
    from api.config import load_settings
    from treesearch.service import Service

    settings = load_settings(data_dir=server.data_dir)
    if not (settings.data_dir / "lineage.db").exists():
        raise NotFound(f"{settings.data_dir} is not a data directory; give --data-dir, or --url for a running server")

    async def offline() -> T:
        async with Service.open(settings, with_vms=False) as service:
            return await direct(service.collector)

    try:
        return asyncio.run(offline())
    except Conflict:
        configured_key = settings.api_key.get_secret_value() if settings.api_key else None
        if not (running := server_using(settings.data_dir, server.api_key or configured_key)):
            raise
    with running as client:
        return served(client)
