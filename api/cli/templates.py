"""Making, listing and removing templates."""

import os
import shlex
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from api.cli.options import Commands, NodeName, find_node
from api.cli.output import note, show
from treesearch import BuildFailed, Client, InvalidRequest
from treesearch.display import size
from treesearch.models.templates import TemplateRecord

commands = Commands()
template = Commands(help="List, save and remove templates.", no_args_is_help=True)
commands.add_typer(template, name="template")

Name = Annotated[str, typer.Option("--name", "-t", help="The template's name. One that has it already is replaced.")]
Env = Annotated[list[str] | None, typer.Option(help="NAME=VALUE, or a variable's NAME, to add to the image's.")]
Command = Annotated[str | None, typer.Option(help="Start the image's ENTRYPOINT with these words in place of CMD.")]
Ready = Annotated[str | None, typer.Option(help="A shell line, tried until it succeeds. Without --start, CMD is run.")]
Programs = Annotated[
    list[str] | None, typer.Option("--program", help="One that actions may name; repeat it. Any, unless given.")
]
_USERNAME_HELP = "For the registry. The password is TREESEARCH_REGISTRY_PASSWORD, or else is read from standard input."


@dataclass
class _TemplateOptions:
    vcpus: Annotated[int | None, typer.Option(help="1, or the base template's, unless given.")] = None
    memory_mib: Annotated[int | None, typer.Option(help="512, or the base template's, unless given.")] = None
    disk_mib: Annotated[int | None, typer.Option(help="8192, or the base template's, unless given.")] = None
    env: Env = None
    workdir: Annotated[str | None, typer.Option(help="The working folder, in place of the image's.")] = None
    command: Command = None
    start: Annotated[str | None, typer.Option(help="A shell line that is left running in the template.")] = None
    ready: Ready = None
    ready_timeout: Annotated[float | None, typer.Option(help="Seconds for that; 300 unless given.")] = None
    network: Annotated[bool | None, typer.Option(help="For RUN and the start command. On if the server's is.")] = None
    programs: Programs = None
    username: Annotated[str | None, typer.Option(envvar="TREESEARCH_REGISTRY_USERNAME", help=_USERNAME_HELP)] = None
    registry: Annotated[
        str | None,
        typer.Option(envvar="TREESEARCH_REGISTRY_HOST", help="The only one to get the login; else the image's own."),
    ] = None

    def parsed(self) -> dict[str, Any]:
        """As `Client.pull` and `Client.build` take them."""
        options = asdict(self) | {"env": _variables("--env", self.env), "command": _words(self.command)}
        username, registry = options.pop("username"), options.pop("registry")
        login = {"username": username, "password": _password(), "registry": registry} if username else None
        return options | {"login": login}


@commands.command()
def pull(
    options: _TemplateOptions,
    client: Client,
    image: Annotated[str, typer.Argument(help="A reference, an OCI layout or a `docker save` archive.")],
    name: Name,
    tag: Annotated[str | None, typer.Option(help="Which image of an archive that has several.")] = None,
) -> None:
    """Make a template from an image."""
    with _build_log() as log:
        _show(client.pull(image, name, tag=tag, on_log=log, **options.parsed()))


@commands.command()
def build(
    options: _TemplateOptions,
    client: Client,
    name: Name,
    context: Annotated[Path, typer.Argument(help="The folder that COPY reads from.")] = Path(),
    file: Annotated[Path | None, typer.Option("--file", "-f", help="The context's Dockerfile unless given.")] = None,
    build_arg: Annotated[list[str] | None, typer.Option(help="NAME=VALUE, or a variable's NAME.")] = None,
    target: Annotated[str | None, typer.Option(help="The stage to build; the last unless given.")] = None,
    no_cache: Annotated[bool, typer.Option("--no-cache", help="Run every step again.")] = False,
    pull: Annotated[bool, typer.Option("--pull", help="Ask registries whether the images' tags have moved.")] = False,
    timeout: Annotated[float | None, typer.Option(help="Seconds for each RUN; 3600 unless given.")] = None,
) -> None:
    """Make a template from a Dockerfile."""
    steps: dict[str, Any] = {"dockerfile": file, "build_args": _variables("--build-arg", build_arg), "target": target}
    steps |= {"no_cache": no_cache, "pull": pull or None, "timeout": timeout}
    with _build_log() as log:
        _show(client.build(context, name, on_log=log, **steps, **options.parsed()))


@template.command("ls")
def list_templates(client: Client) -> None:
    """List the templates."""
    _show(client.templates())


@template.command()
def save(client: Client, node: NodeName, name: Name, programs: Programs = None) -> None:
    """Make a template of a node as it is, running processes included."""
    _show(find_node(client, node).as_template(name, programs=programs))


@template.command("rm")
def remove(client: Client, names: Annotated[list[str], typer.Argument(help="Of templates.")]) -> None:
    """Remove templates. Trees that began with them go on."""
    for name in names:
        client.delete_template(name)


@template.command()
def prune(client: Client) -> None:
    """Forget cached build steps and image layers. Every template stays."""
    freed = client.prune_build_cache()
    show({"bytes_freed": freed}, ["freed"], [[size(freed)]])


@contextmanager
def _build_log() -> Iterator[Callable[[str], None]]:
    """A failure's message quotes the end of the log, which here has just been shown."""
    shown = deque[str](maxlen=100)

    def log(line: str) -> None:
        note(line)
        shown.append(f"  {line}")

    try:
        yield log
    except BuildFailed as error:
        raise BuildFailed("\n".join(line for line in str(error).split("\n") if line not in shown)) from None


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
    columns = "name", "source", "vCPUs", "memory", "disk", "start"
    show({"templates": data} if isinstance(data, list) else data, columns, rows)
