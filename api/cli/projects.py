"""treesearch project, treesearch key, treesearch share"""

import sys
from datetime import datetime
from typing import Annotated

import typer
from pydantic import ByteSize, TypeAdapter, ValidationError

from api.cli.options import Commands, Yes
from api.cli.output import confirm, note, show
from treesearch import Client, InvalidRequest, KeyRecord, NotFound, ProjectRecord
from treesearch.display import size

commands = Commands()
commands.add_typer(projects := Commands(no_args_is_help=True), name="project", help="Keep a server's users apart.")
commands.add_typer(keys := Commands(no_args_is_help=True), name="key", help="Make and revoke a project's keys.")

_Name = Annotated[str, typer.Argument(metavar="PROJECT", help="Small letters, digits, - and _.")]
_MaxVms = Annotated[str | None, typer.Option(metavar="COUNT", help="The most guests at once, or none.")]
_MaxBytes = Annotated[str | None, typer.Option(metavar="SIZE", help="The most that it stores, like 50GiB, or none.")]


@projects.command("create")
def create_project(client: Client, name: _Name, max_vms: _MaxVms = None, max_bytes: _MaxBytes = None) -> None:
    """Make a project. `treesearch key create` then gives it a key."""
    _show_project(client.create_project(name, **_quotas(max_vms, max_bytes)))
    note(f"Give it a key with `treesearch key create {name}`.")


@projects.command("list")
def list_projects(client: Client) -> None:
    """List the projects, with their quotas. A project's own key sees only that one."""
    found = client.projects()
    _show_projects({"projects": found}, found)


@projects.command("update")
def update_project(client: Client, name: _Name, max_vms: _MaxVms = None, max_bytes: _MaxBytes = None) -> None:
    """Change a project's quotas. Those that are not given stay."""
    _show_project(client.update_project(name, **_quotas(max_vms, max_bytes)))


@projects.command("delete")
def delete_project(
    client: Client,
    name: _Name,
    force: Annotated[bool, typer.Option("--force", help="Delete its trees, sandboxes and templates too.")] = False,
    yes: Yes = False,
) -> None:
    """Delete a project and its keys."""
    if force and not yes and sys.stdin and sys.stdin.isatty():
        confirm(f"Delete project {name!r} and all that it holds, for good?")
    client.delete_project(name, force=force)
    note(f"Deleted project {name}.")


@keys.command("create")
def create_key(
    client: Client,
    project: _Name,
    read_only: Annotated[bool, typer.Option("--read-only", help="For someone who should only look.")] = False,
    label: Annotated[str | None, typer.Option(help="Whose it is, or what it is for.")] = None,
) -> None:
    """Make a key, and print it. It cannot be shown again."""
    made = client.create_key(project, read_only=read_only, label=label)
    print(made.key)
    note(f"It cannot be shown again. To end it, run `treesearch key revoke {project} {made.id}`.")


@keys.command("list")
def list_keys(client: Client, project: _Name) -> None:
    """List a project's keys, by their ids."""
    found = client.project_keys(project)
    show({"keys": found}, ["id", "rights", "label", "created"], map(_key_row, found))


@keys.command("revoke")
def revoke_key(client: Client, project: _Name, id: Annotated[str, typer.Argument(help="The key's id.")]) -> None:
    """End a key at once, and with it its requests, and the links and sign-ins that it made."""
    client.revoke_key(project, id)
    note(f"Revoked key {id}.")


@commands.command()
def share(
    client: Client,
    name: Annotated[str, typer.Argument(help="A tree's name or id, or a run's name.")],
    run: Annotated[bool, typer.Option("--run", help="The name is a run's.")] = False,
    write: Annotated[bool, typer.Option("--write", help="Let it expand, prune and open terminals too.")] = False,
) -> None:
    """Print a link that opens one tree or one run in the browser, and nothing else. It must be followed in an hour."""
    if not run:
        return print(client.get_tree(name).browser_url(read_only=not write, limited=True))
    if not client.trees(run=name):
        raise NotFound(f"there is no run {name!r}; `treesearch runs` lists them")
    print(client.browser_url(read_only=not write, run=name))


def _quotas(max_vms: str | None, max_bytes: str | None) -> dict[str, int | None]:
    quotas = {}
    for name, text, kind in (("max_vms", max_vms, int), ("max_bytes", max_bytes, ByteSize)):
        try:
            if text is not None:
                quotas[name] = None if text.lower() == "none" else int(TypeAdapter(kind).validate_python(text))
        except ValidationError:
            example = "8" if kind is int else "50GiB"
            raise InvalidRequest(
                f"--{name.replace('_', '-')} cannot be {text!r}; give {example}, say, or none"
            ) from None
    return quotas


def _show_project(project: ProjectRecord) -> None:
    _show_projects(project, [project])


def _show_projects(data: object, found: list[ProjectRecord]) -> None:
    rows = [(it.name, size(it.bytes), None if it.max_bytes is None else size(it.max_bytes), it.max_vms) for it in found]
    show(data, ["project", "stored", "max bytes", "max VMs"], rows)


def _key_row(key: KeyRecord) -> tuple[str, ...]:
    created = datetime.fromtimestamp(key.created).isoformat(" ", "minutes")
    return key.id, "read-only" if key.read_only else "write", key.label, created
