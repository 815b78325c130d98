"""treesearch hosts, treesearch drain, treesearch undrain"""

import sys
import time
from collections import Counter
from typing import Annotated, Any

import typer

from api.cli.options import Commands
from api.cli.output import console, note, show, stderr
from treesearch import Client, Conflict, Unreachable
from treesearch.display import plain, size
from treesearch.models.records import HostRecord

commands = Commands()

_Host = Annotated[str, typer.Argument(help="A host's name or id.")]
_COLUMNS = "host", "state", "load", "VMs", "sandboxes", "memory", "cache", "traffic"
_POLL_SECONDS = 0.5


@commands.command()
def hosts(client: Client) -> None:
    """List the hosts that run VMs, with the load, cache and health of each."""
    found = client.hosts()
    _show({"hosts": found}, found)


@commands.command()
def drain(
    client: Client,
    host: _Host,
    wait: Annotated[bool, typer.Option(help="Return only once it can be switched off.")] = True,
) -> None:
    """Move all work off a cluster's host. Ctrl-C ends only the wait; `undrain` ends the drain."""
    record = client.drain(host)
    if wait:
        record = _drained(client, record)
    _show(record, [record])


@commands.command()
def undrain(client: Client, host: _Host) -> None:
    """Let a host take work again."""
    record = client.undrain(host)
    _show(record, [record])


def _drained(client: Client, host: HostRecord) -> HostRecord:
    said = ""
    with stderr.status("Draining"):
        while host.state != "drained":
            if host.state == "down":
                raise Unreachable(f"{host.name} is down, and was not drained: {host.problem or 'it does not answer'}")
            if host.state == "ready":
                raise Conflict(f"{host.name} was put back to work before it was drained; drain it again")
            if (progress := _progress(host)) != said:
                note(said := progress)
            time.sleep(_POLL_SECONDS)
            if not (latest := next((each for each in client.hosts() if each.id == host.id), None)):
                raise Unreachable(f"{host.name} left the cluster before it was drained")
            host = latest
    return host


def _progress(host: HostRecord) -> str:
    line = f"{host.name} is {host.state}. Sandboxes: {host.sandboxes}"
    if host.status:
        line += f", running VMs: {host.status.running_vms}, uploaded: {size(host.status.uploaded_bytes)}"
    return line


def _show(data: Any, hosts: list[HostRecord]) -> None:
    names = Counter(host.name for host in hosts)
    # Only its id tells a host from another of the same name.
    labelled = [(host.name if names[host.name] == 1 else f"{host.name}\n{host.id}", host) for host in hosts]
    show(data, _COLUMNS, [_row(label, host) for label, host in labelled])
    for host in hosts:
        if host.problem and sys.stdout.isatty():
            console.print(plain(f"{host.name} is {host.state}: {host.problem}"))


def _row(label: str, host: HostRecord) -> tuple[object, ...]:
    if not (status := host.status):
        return label, host.state, None, None, host.sandboxes
    return (
        label,
        host.state,
        f"{status.load:.1f}/{status.cpus}",
        f"{status.running_vms}/{status.max_vms}\n{status.hot_vms} hot",
        host.sandboxes,
        f"{size(status.memory_total_bytes - status.memory_available_bytes)}\nof {size(status.memory_total_bytes)}",
        size(status.cached_bytes),
        f"{size(status.fetched_bytes)} in\n{size(status.served_bytes + status.uploaded_bytes)} out",
    )
