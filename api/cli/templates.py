"""Making, listing and removing templates."""

import os
import shlex
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from api.cli.output import ApiKey, Url, show
from api.cli.resolve import NodeName, find_node
from treesearch import BuildFailed, Client, InvalidRequest
from treesearch.display import plain, size
from treesearch.models.templates import TemplateRecord

commands = typer.Typer()
template = typer.Typer(help="List, save and remove templates.", no_args_is_help=True)
commands.add_typer(template, name="template")

Name = Annotated[str, typer.Option("--name", "-t", help="The template's name. One that has it already is replaced.")]
Vcpus = Annotated[int | None, typer.Option(help="1, or the base template's, unless given.")]
Memory = Annotated[int | None, typer.Option(help="512, or the base template's, unless given.")]
Disk = Annotated[int | None, typer.Option(help="8192, or the base template's, unless given.")]
Env = Annotated[list[str] | None, typer.Option(help="NAME=VALUE, or a variable's NAME, to add to the image's.")]
Workdir = Annotated[str | None, typer.Option(help="The working folder, in place of the image's.")]
Command = Annotated[str | None, typer.Option(help="Start the image's ENTRYPOINT with these words in place of CMD.")]
Start = Annotated[str | None, typer.Option(help="A shell line that is left running in the template.")]
Ready = Annotated[str | None, typer.Option(help="A shell line, tried until it succeeds. Without --start, CMD is run.")]
ReadyTimeout = Annotated[float | None, typer.Option(help="Seconds for that; 300 unless given.")]
Network = Annotated[bool | None, typer.Option(help="For RUN and the start command. On if the server's is.")]
Programs = Annotated[
    list[str] | None, typer.Option("--program", help="One that actions may name; repeat it. Any, unless given.")
]
Registry = Annotated[
    str | None,
    typer.Option(envvar="TREESEARCH_REGISTRY_HOST", help="The only one to get the login; else the image's own."),
]
Username = Annotated[
    str | None,
    typer.Option(
        envvar="TREESEARCH_REGISTRY_USERNAME",
        help="For the registry. The password is TREESEARCH_REGISTRY_PASSWORD, or else is read from standard input.",
    ),
]


@commands.command()
def pull(
    image: Annotated[str, typer.Argument(help="A reference, an OCI layout or a `docker save` archive.")],
    name: Name,
    tag: Annotated[str | None, typer.Option(help="Which image of an archive that has several.")] = None,
    vcpus: Vcpus = None,
    memory_mib: Memory = None,
    disk_mib: Disk = None,
    env: Env = None,
    workdir: Workdir = None,
    command: Command = None,
    start: Start = None,
    ready: Ready = None,
    ready_timeout: ReadyTimeout = None,
    network: Network = None,
    programs: Programs = None,
    username: Username = None,
    registry: Registry = None,
    url: Url = None,
    api_key: ApiKey = None,
) -> None:
    """Make a template from an image."""
    options: dict[str, Any] = {"vcpus": vcpus, "memory_mib": memory_mib, "disk_mib": disk_mib, "programs": programs}
    options |= {"start": start, "ready": ready, "ready_timeout": ready_timeout, "network": network}
    options |= {"env": _variables("--env", env), "workdir": workdir, "command": _words(command)}
    with Client(url, api_key) as client, _build_log() as log:
        _show(client.pull(image, name, tag=tag, login=_login(username, registry), on_log=log, **options))


@commands.command()
def build(
    name: Name,
    context: Annotated[Path, typer.Argument(help="The folder that COPY reads from.")] = Path(),
    file: Annotated[Path | None, typer.Option("--file", "-f", help="The context's Dockerfile unless given.")] = None,
    build_arg: Annotated[list[str] | None, typer.Option(help="NAME=VALUE, or a variable's NAME.")] = None,
    target: Annotated[str | None, typer.Option(help="The stage to build; the last unless given.")] = None,
    no_cache: Annotated[bool, typer.Option("--no-cache", help="Run every step again.")] = False,
    pull: Annotated[bool, typer.Option("--pull", help="Ask registries whether the images' tags have moved.")] = False,
    timeout: Annotated[float | None, typer.Option(help="Seconds for each RUN; 3600 unless given.")] = None,
    vcpus: Vcpus = None,
    memory_mib: Memory = None,
    disk_mib: Disk = None,
    env: Env = None,
    workdir: Workdir = None,
    command: Command = None,
    start: Start = None,
    ready: Ready = None,
    ready_timeout: ReadyTimeout = None,
    network: Network = None,
    programs: Programs = None,
    username: Username = None,
    registry: Registry = None,
    url: Url = None,
    api_key: ApiKey = None,
) -> None:
    """Make a template from a Dockerfile."""
    options: dict[str, Any] = {"vcpus": vcpus, "memory_mib": memory_mib, "disk_mib": disk_mib, "programs": programs}
    options |= {"start": start, "ready": ready, "ready_timeout": ready_timeout, "network": network}
    options |= {"env": _variables("--env", env), "workdir": workdir, "command": _words(command)}
    options |= {"build_args": _variables("--build-arg", build_arg), "no_cache": no_cache, "timeout": timeout}
    options |= {"dockerfile": file, "target": target, "pull": pull or None, "login": _login(username, registry)}
    with Client(url, api_key) as client, _build_log() as log:
        _show(client.build(context, name, on_log=log, **options))


@template.command("ls")
def list_templates(url: Url = None, api_key: ApiKey = None) -> None:
    """List the templates."""
    with Client(url, api_key) as client:
        _show(client.templates())


@template.command()
def save(node: NodeName, name: Name, programs: Programs = None, url: Url = None, api_key: ApiKey = None) -> None:
    """Make a template of a node as it is, running processes included."""
    with Client(url, api_key) as client:
        _show(find_node(client, node).as_template(name, programs=programs))


@template.command("rm")
def remove(
    names: Annotated[list[str], typer.Argument(help="Of templates.")], url: Url = None, api_key: ApiKey = None
) -> None:
    """Remove templates. Trees that began with them go on."""
    with Client(url, api_key) as client:
        for name in names:
            client.delete_template(name)


@template.command()
def prune(url: Url = None, api_key: ApiKey = None) -> None:
    """Forget cached build steps and image layers. Every template stays."""
    with Client(url, api_key) as client:
        freed = client.prune_build_cache()
    show({"bytes_freed": freed}, ["freed"], [[size(freed)]])


@contextmanager
def _build_log() -> Iterator[Callable[[str], None]]:
    """A failure's message quotes the end of the log, which here has just been shown."""
    errors, shown = Console(stderr=True, soft_wrap=True), deque[str](maxlen=100)

    def log(line: str) -> None:
        errors.print(plain(line))
        shown.append(f"  {line}")

    try:
        yield log
    except BuildFailed as error:
        raise BuildFailed("\n".join(line for line in str(error).split("\n") if line not in shown)) from None


def _login(username: str | None, registry: str | None) -> dict[str, str | None] | None:
    return {"username": username, "password": _password(), "registry": registry} if username else None


def _password() -> str:
    if password := os.environ.get("TREESEARCH_REGISTRY_PASSWORD"):
        return password
    return str(typer.prompt("Password", hide_input=True, err=True)) if sys.stdin.isatty() else sys.stdin.read().strip()


def _variables(flag: str, texts: list[str] | None) -> dict[str, str] | None:
    values = {}
    for name, equals, value in (text.partition("=") for text in texts or []):
        if not equals and name not in os.environ:
            raise InvalidRequest(f"{flag} {name} has no value; write {name}=VALUE, or set that variable")
        values[name] = value if equals else os.environ[name]
    return values or None


def _words(command: str | None) -> list[str] | None:
    try:
        return None if command is None else shlex.split(command)
    except ValueError as error:
        raise InvalidRequest(f"--command cannot be split into words: {error}") from None


def _show(data: TemplateRecord | list[TemplateRecord]) -> None:
    rows = [
        (each.name, each.source, each.vcpus, size(each.memory_mib << 20), size(each.disk_mib << 20), each.start)
        for each in (data if isinstance(data, list) else [data])
    ]
    show(
        {"templates": data} if isinstance(data, list) else data,
        ["name", "source", "vCPUs", "memory", "disk", "start"],
        rows,
    )
