"""The options and arguments that commands share, and the nodes and sandboxes that the arguments name."""

import functools
import inspect
import re
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, is_dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from treesearch import Client, InvalidRequest, Node, NotFound, Sandbox, TreesearchError
from treesearch.models.fields import RuntimeName

_MONITOR_HELP = "auto, the default, takes the best that works."
_ACCELERATOR_HELP = "auto, the default, takes KVM if it works. emulated never opens /dev/kvm."

Url = Annotated[str | None, typer.Option(envvar="TREESEARCH_URL", help="The server's address.")]
ApiKey = Annotated[str | None, typer.Option(envvar="TREESEARCH_API_KEY", help="A key to the server.")]
DataDir = Annotated[Path | None, typer.Option(envvar="TREESEARCH_DATA_DIR", help="Where trees and layers are kept.")]
Monitor = Annotated[
    Literal["auto", "firecracker", "qemu"] | None,
    typer.Option(envvar="TREESEARCH_MONITOR", case_sensitive=False, help=_MONITOR_HELP),
]
Accelerator = Annotated[
    Literal["auto", "kvm", "emulated"] | None,
    typer.Option(envvar="TREESEARCH_ACCELERATOR", case_sensitive=False, help=_ACCELERATOR_HELP),
]
Runtime = Annotated[
    RuntimeName | None,
    typer.Option(case_sensitive=False, help="What runs the guests; the server's default unless given."),
]
Kernel = Annotated[Path | None, typer.Option(envvar="TREESEARCH_KERNEL", help="A guest kernel of your own.")]
Firecracker = Annotated[Path | None, typer.Option(envvar="TREESEARCH_FIRECRACKER", help="A Firecracker of your own.")]
Clean = Annotated[
    list[str] | None, typer.Option(metavar="PATH", help="Grade in a fresh machine that gets only these paths.")
]


@dataclass
class MonitorOptions:
    monitor: Monitor = None
    accelerator: Accelerator = None


@dataclass
class VmOptions(MonitorOptions):
    kernel: Kernel = None
    firecracker: Firecracker = None


class Commands(typer.Typer):
    """Its commands can take groups of options, which follow their own in the help.

    A parameter whose type is a dataclass stands for an option for each field. One whose type is `Client` stands for
    --url and --api-key, and is closed when the command ends.
    """

    def command(self, name: str | None = None, **settings: Any) -> Callable[[Callable[..., None]], Any]:
        register = super().command(name, **settings)
        return lambda function: register(_with_groups(function))


def _client(url: Url = None, api_key: ApiKey = None) -> Client:
    return Client(url, api_key)


def _with_groups(command: Callable[..., None]) -> Callable[..., None]:
    parameters = dict(inspect.signature(command).parameters)
    groups: dict[str, Callable[..., Any]] = {}
    for name, parameter in parameters.copy().items():
        if parameter.annotation is Client or is_dataclass(parameter.annotation):
            groups[name] = _client if parameter.annotation is Client else parameters[name].annotation
            parameters |= inspect.signature(groups[name]).parameters
            del parameters[name]

    @functools.wraps(command)
    def run(**options: Any) -> None:
        with ExitStack() as stack:
            for name, make in groups.items():
                group = make(**{field: options.pop(field) for field in inspect.signature(make).parameters})
                options[name] = stack.enter_context(group) if isinstance(group, Client) else group
            command(**options)

    run.__signature__ = inspect.Signature(list(parameters.values()))  # type: ignore[attr-defined]
    return run


def complete(incomplete: str) -> list[tuple[str, str]]:
    try:
        with Client() as client:
            return [(box.id, box.state) for box in client.sandboxes() if box.id.startswith(incomplete)]
    except TreesearchError:
        return []


_HELP = "A sandbox's id, or enough of its start to tell it from the others."
SandboxName = Annotated[str, typer.Argument(help=_HELP, autocompletion=complete)]
SandboxNames = Annotated[list[str], typer.Argument(help=_HELP, autocompletion=complete)]
_NODE_HELP = "A node's id, or enough of its start to tell it from the others; or a tree's name, for its root."
NodeName = Annotated[str, typer.Argument(metavar="NODE", help=_NODE_HELP)]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first, as it does on a terminal.")]
User = Annotated[str, typer.Option("--user", "-u", help="The account in the sandbox.")]
Private = Annotated[
    bool | None, typer.Option("--private/--public", help="Whether its ports ask for its traffic token.")
]


def find_node(client: Client, name: str) -> Node:
    """A whole id or a tree's name comes before an abbreviation."""
    with suppress(NotFound):
        return client.node(name)
    with suppress(NotFound):
        return client.get_tree(name).root
    if node := whole_node_id(client, name):
        return client.node(node)
    raise NotFound(f"there is no node or tree {name!r}; `treesearch tree` lists the trees")


def whole_node_id(client: Client, prefix: str) -> str | None:
    if not re.fullmatch("[0-9a-fA-F]+", prefix):
        return None
    if len(found := client.node_ids(prefix)) > 1:
        raise _ambiguous(prefix, found)
    return next(iter(found), None)


def find_sandbox(client: Client, prefix: str) -> Sandbox:
    match [box for box in client.sandboxes() if prefix and box.id.startswith(prefix.lower())]:
        case [box]:
            return box
        case []:
            raise NotFound(f"there is no sandbox {prefix!r}; `treesearch ls` lists them")
        case several:
            raise _ambiguous(prefix, [box.id for box in several])


def _ambiguous(prefix: str, ids: list[str]) -> InvalidRequest:
    return InvalidRequest(f"{prefix!r} could be any of {', '.join(ids[:10])}; type more")
