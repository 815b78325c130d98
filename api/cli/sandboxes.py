"""Live sandboxes, for use by hand."""

import os
import re
import sys
import time
from datetime import timedelta
from typing import Annotated

import typer

from api.cli import files
from api.cli.options import Commands, Private, Runtime, SandboxName, SandboxNames, User, find_sandbox, whole_node_id
from api.cli.output import show
from api.cli.terminal import RemoteProcess
from treesearch import Client, InvalidRequest, NotFound, Sandbox, shells
from treesearch.sdk.handle import given

commands = Commands()
commands.add_typer(files.commands)

_Variables = Annotated[
    list[str] | None, typer.Option("--env", "-e", metavar="NAME=VALUE", help="NAME=VALUE. May be repeated.")
]
_Snapshots = Annotated[bool, typer.Option("--snapshots", help="Snapshots, in place of sandboxes.")]
_DURATION = "Seconds, or like 90s, 15m, 2h or 1d"
_SHELL = ["/bin/sh", "-c", 'exec "$(command -v bash || echo sh)" -l']


@commands.command()
def start(
    client: Client,
    source: Annotated[str, typer.Argument(help="A template, a snapshot, or a node's id or its start.")] = "base",
    detach: Annotated[bool, typer.Option("--detach", "-d", help="Print its id, and open no shell.")] = False,
    timeout: Annotated[str, typer.Option(help=f"When it pauses. {_DURATION}.")] = "never",
    idle_after: Annotated[str, typer.Option(help="How long unused before it may be frozen.")] = "never",
    network: Annotated[bool | None, typer.Option(help="The internet; as its tree has it unless given.")] = None,
    runtime: Runtime = None,
    private: Private = None,
    env: _Variables = None,
    user: User = "root",
) -> None:
    """Start a sandbox and open a shell in it. It outlives the shell."""
    lifetime = {"timeout": _seconds(timeout), "idle_after": _seconds(idle_after)}
    options = {"network": network, "env": _variables(env)} | lifetime | given(private=private, runtime=runtime)
    try:
        box = client.start(source, **options)
    except NotFound:
        if not (node := whole_node_id(client, source)):
            raise
        box = client.start(node, **options)
    if detach:
        return print(box.id)
    _shell(box, user)


@commands.command()
def attach(client: Client, sandbox: SandboxName, user: User = "root") -> None:
    """Return to a sandbox's shell, or open one. Ctrl-] leaves it running."""
    _shell(find_sandbox(client, sandbox), user)


@commands.command("exec", context_settings={"allow_interspersed_args": False})
def execute(
    client: Client,
    sandbox: SandboxName,
    command: Annotated[list[str], typer.Argument(help="One shell line, or a program and its arguments.")],
    tty: Annotated[bool, typer.Option("--tty", "-t", help="Give it this terminal.")] = False,
    cwd: Annotated[str | None, typer.Option(help="The folder to run it in.")] = None,
    env: _Variables = None,
    user: User = "root",
    bashrc: Annotated[bool, typer.Option("--bashrc", help="Run it under a bash that has read ~/.bashrc.")] = False,
) -> None:
    """Run a command in a sandbox, and exit as it does. Options go before the sandbox."""
    if not (command := command[command[0] == "--" :]):
        raise InvalidRequest("name a command to run")
    if tty and not os.isatty(0):
        raise InvalidRequest("--tty needs a terminal as standard input")
    shell = ("bash",) if bashrc else ("/bin/sh",)
    argv = shells.command_line(shell, command[0] if len(command) == 1 else command, bashrc)
    process = RemoteProcess(find_sandbox(client, sandbox), tty, _variables(env), run=argv, cwd=cwd, user=user)
    raise typer.Exit(process.follow())


@commands.command()
def ls(client: Client, snapshots: _Snapshots = False) -> None:
    """List the sandboxes."""
    if not snapshots:
        return _show(client.sandboxes())
    found = client.snapshots()
    show({"snapshots": found}, ["snapshot", "node", "sandbox"], [(it.name, it.node, it.sandbox) for it in found])


@commands.command()
def pause(client: Client, sandboxes: SandboxNames) -> None:
    """Capture sandboxes as nodes and end their VMs."""
    _show([box.pause() for box in _find_all(client, sandboxes)])


@commands.command()
def resume(client: Client, sandboxes: SandboxNames) -> None:
    """Let paused sandboxes run again."""
    _show([box.resume() for box in _find_all(client, sandboxes)])


@commands.command()
def timeout(
    client: Client,
    sandbox: SandboxName,
    duration: Annotated[str, typer.Argument(help=f"{_DURATION}; or never.")],
    delete: Annotated[bool | None, typer.Option("--delete/--pause", help="What happens then.")] = None,
) -> None:
    """Set a sandbox's time to live, counted from now."""
    then = {} if delete is None else {"on_timeout": "delete" if delete else "pause"}
    _show([find_sandbox(client, sandbox).update(timeout=_seconds(duration), **then)])


@commands.command()
def fork(
    client: Client,
    sandbox: SandboxName,
    count: Annotated[int, typer.Option("--count", "-n", help="How many copies.")] = 1,
) -> None:
    """Start copies of a sandbox as it is now, running processes included."""
    _show(find_sandbox(client, sandbox).fork(count))


@commands.command()
def snapshot(
    client: Client,
    sandbox: SandboxName,
    name: Annotated[str | None, typer.Argument(help="The id of its node unless given.")] = None,
) -> None:
    """Capture a sandbox under a name that `start` takes."""
    taken = find_sandbox(client, sandbox).snapshot(name)
    show(taken, ["snapshot", "node"], [(taken.name, taken.node)])


@commands.command()
def rm(client: Client, names: SandboxNames, snapshots: _Snapshots = False) -> None:
    """Delete sandboxes."""
    for name in names if snapshots else ():
        client.delete_snapshot(name)
    for box in () if snapshots else _find_all(client, names):
        box.close()


def _shell(box: Sandbox, user: str) -> None:
    if on_terminal := os.isatty(0):
        print(f"In sandbox {box.id}. Ctrl-] detaches.", file=sys.stderr)
    shell = RemoteProcess(box, on_terminal, {}, run=_SHELL, user=user, name=f"shell of {user}" if on_terminal else None)
    if shell.attached:
        print("Back in its shell. Press Enter for a prompt.", file=sys.stderr)
    status = shell.follow()
    print(f"\nSandbox {box.id} runs on; `treesearch attach`, `pause` and `rm` take its id.", file=sys.stderr)
    raise typer.Exit(status)


def _find_all(client: Client, names: list[str]) -> list[Sandbox]:
    """Before anything is done to any, so that a typo in one leaves all as they were."""
    return list(dict.fromkeys(find_sandbox(client, name) for name in names))


def _show(sandboxes: list[Sandbox]) -> None:
    def row(box: Sandbox) -> tuple[object, ...]:
        left = box.expires and timedelta(seconds=max(round(box.expires - time.time()), 0))
        return box.id, box.state, box.source, box.node, left

    show({"sandboxes": sandboxes}, ["sandbox", "state", "from", "node", "time left"], map(row, sandboxes))


def _seconds(duration: str) -> float | None:
    if (text := duration.strip().lower()) == "never":
        return None
    if not (found := re.fullmatch(r"(\d+\.?\d*) ?([smhd]?)", text)):
        raise InvalidRequest(f"{duration!r} is not a duration; give seconds, or 90s, 15m, 2h, 1d or never")
    return float(found[1]) * {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}[found[2]]


def _variables(pairs: list[str] | None) -> dict[str, str]:
    if any("=" not in pair for pair in pairs or []):
        raise InvalidRequest("--env takes NAME=VALUE")
    return dict(pair.split("=", 1) for pair in pairs or [])
