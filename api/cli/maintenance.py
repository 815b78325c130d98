"""treesearch check, gc and df"""

import asyncio
import sys
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, TypeVar

import typer

from api.cli.connect import ServerOptions, is_data_dir, no_data_dir, server_using
from api.cli.options import ApiKey, DataDir, Url
from api.cli.output import print_json, print_table, say, show, stderr
from treesearch import Client, Conflict, DiskUsage
from treesearch.display import brief, size
from treesearch.locations import saved_login

if TYPE_CHECKING:
    from treesearch.service import Service

T = TypeVar("T")
commands = typer.Typer()


@commands.command()
def check(data_dir: DataDir = None, url: Url = None, api_key: ApiKey = None) -> None:
    """Hash everything that any node needs, and name the nodes that damage affects."""
    with stderr.status("Checking"):
        report = _maintain(ServerOptions(url, api_key, data_dir), Client.check, lambda it: it.collector.check())
    if report.problems:
        rows = [(each.message, brief(" ".join(each.nodes), 200)) for each in report.problems]
        show(report, ["problem", "affects"], rows)
        raise typer.Exit(1)
    show(report, ["nodes", "blobs", "size", "problems"], [(report.nodes, report.blobs, size(report.bytes), "none")])


@commands.command()
def gc(data_dir: DataDir = None, url: Url = None, api_key: ApiKey = None) -> None:
    """Free every blob that nothing needs and the memory images that no guest is using, and compress older blobs."""

    def served(client: Client) -> tuple[int, int]:
        images = image_bytes(client)
        return client.gc(), max(0, images - image_bytes(client))

    async def direct(service: "Service") -> tuple[int, int]:
        return await service.collector.collect(), 0  # Only a running server has images.

    with stderr.status("Collecting"):
        freed, images = _maintain(ServerOptions(url, api_key, data_dir), served, direct)
    show({"bytes_freed": freed}, ["freed", "memory images freed"], [(size(freed), size(images))])


@commands.command()
def df(data_dir: DataDir = None, url: Url = None, api_key: ApiKey = None) -> None:
    """Show where the disk went, and what frees each part."""
    with stderr.status("Measuring"):
        usage = _maintain(ServerOptions(url, api_key, data_dir), Client.disk_usage, lambda it: it.usage.of_server())
    _print_usage(usage) if sys.stdout.isatty() else print_json(usage)


def image_bytes(client: Client) -> int:
    return int(client.server().get("image_bytes", 0))


def _print_usage(usage: DiskUsage) -> None:
    if disk := usage.disk:
        parts = [(each.name, size(each.bytes), each.freed_by) for each in disk.parts]
        print_table([disk.data_dir, "size", "freed by"], [*parts, ("total", size(disk.total_bytes), "")])
        say(f"\nThe disk has {size(disk.free_bytes)} free.")
        say(f"The guest cache, {disk.guest_cache}, takes {size(disk.guest_cache_bytes)}.")
        say("You may remove it while no server runs; the next start downloads and builds the guest again.\n")
        say("The sizes below are before compression, so they need not match those above.\n")
    # Someone who has made no project need not meet the word.
    several = len(usage.projects) > 1
    if several or not disk or any(each.max_bytes is not None for each in usage.projects):
        rows = []
        for each in usage.projects:
            stored = map(size, (each.tree_bytes, each.template_bytes, each.build_cache_bytes, each.bytes))
            rows.append((each.name, *stored, "none" if each.max_bytes is None else size(each.max_bytes)))
        print_table(["project", "trees", "templates", "build cache", "in all", "quota"], rows)
        say()
    if usage.largest:
        items = [(it.name, it.kind, size(it.bytes), it.project)[: 3 + several] for it in usage.largest]
        print_table(["largest", "kind", "stored", "project"][: 3 + several], items)


def _maintain(server: ServerOptions, served: Callable[[Client], T], direct: Callable[["Service"], Awaitable[T]]) -> T:
    """Work on the data directory itself, or through the server that is using it."""
    if server.url and not server.data_dir:
        with Client(server.url, server.api_key) as client:
            return served(client)
    from api.config import load_settings
    from treesearch.service import Service

    settings = load_settings(data_dir=server.data_dir)
    if not is_data_dir(settings.data_dir):
        if server.data_dir or not saved_login()[0]:
            raise no_data_dir(settings.data_dir)
        with Client(None, server.api_key) as client:
            return served(client)

    async def offline() -> T:
        async with Service.open(settings, with_vms=False) as service:
            return await direct(service)

    try:
        return asyncio.run(offline())
    except Conflict:
        configured_key = settings.api_key.get_secret_value() if settings.api_key else None
        if not (running := server_using(settings.data_dir, server.api_key or configured_key)):
            raise
    with running as client:
        return served(client)
