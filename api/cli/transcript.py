"""treesearch transcript and diff: what led to a node, and what it changed."""

import shlex
import sys
from textwrap import indent
from typing import Annotated, Any

import typer

from api.cli.options import Commands, NodeName, find_node
from api.cli.output import print_json, say, show, stderr, warn
from treesearch import Client, InvalidRequest, Node, Observation
from treesearch.display import size
from treesearch.models.agent_calls import message_in
from treesearch.models.conversations import reply_of
from treesearch.models.formatting import calls_text, label, news_text, observation_text

commands = Commands()

_PATCH_STYLES = {"+": "green", "-": "red", "@": "cyan", "d": "bold"}
"""By a line's first character."""


@commands.command()
def transcript(client: Client, node: NodeName) -> None:
    """Show every step from the start of a tree to a node: what the model said, what was run, and what it printed."""
    path = find_node(client, node).path()
    tree = client.get_tree(path[0].tree)
    instruction = found if isinstance(found := tree.metadata.get("instruction"), str) else None
    if not sys.stdout.isatty():
        return print_json({"tree": tree.name, "instruction": instruction, "nodes": path})
    say(f"{tree.name}, from the template {tree.template}", "bold")
    _say_indented(instruction or "", "italic")
    for step in path:
        say(f"\n{_heading(step)}", "bold")
        _say_indented((reply_of(step) or {}).get("content", ""), "italic")
        if step.action:
            _say_action(step.action, step.observation)


@commands.command()
def diff(
    client: Client,
    node: NodeName,
    against: Annotated[str | None, typer.Option(metavar="NODE", help="Its parent unless given.")] = None,
    path: Annotated[list[str] | None, typer.Option(help="Look only under this path. May be repeated.")] = None,
) -> None:
    """Show how a node's files differ from its parent's, or from another node's."""
    found = find_node(client, node)
    if not (against or found.parent):
        raise InvalidRequest(f"node {found.id} is the start of its tree; name a node to compare with, in --against")
    with stderr.status("Comparing"):
        changes = found.diff(against and find_node(client, against), path or None)
    rows = [(each.status, each.path, "binary" if each.binary else each.type, size(each.size)) for each in changes.files]
    show(changes, ["status", "path", "type", "size"], rows)
    if sys.stdout.isatty():
        for line in f"\n{changes.patch}".split("\n")[:-1]:
            say(line, _PATCH_STYLES.get(line[:1], ""))
    if changes.truncated:
        warn("the diff is too large to show whole; --path narrows it")


def _heading(node: Node) -> str:
    facts = [f"Step {node.depth}" if node.parent else "Start", f"node {node.id}"]
    facts += [f"reward {node.reward:g}"] if node.reward is not None else []
    return ", ".join(facts + [mark for mark in (node.terminal, node.state) if mark not in (None, "ready") and mark])


def _say_action(action: dict[str, Any], seen: Observation | None) -> None:
    steps = action.get("sequence")
    if steps and seen and seen.steps and len(seen.steps) == len(steps) and not seen.dropped:
        for step, its_own in zip(steps, seen.steps, strict=True):
            _say_action(step, its_own)
    else:
        _say_indented(_as_typed(action), "cyan")
        told = observation_text(seen) if not seen or seen.request is None else news_text(seen.request)
        _say_indented(told, margin="    ")


def _as_typed(action: dict[str, Any]) -> str:
    """In full, but for the contents of the files that it writes."""
    match action:
        case {"run": str(line)} | {"run": ["/bin/bash", "-l", "-c", str(line)]}:  # The second is E2B's.
            return f"$ {line}"
        case {"run": list(arguments)}:
            return f"$ {shlex.join(arguments)}"
        case {"agent": command}:
            return _as_typed({"run": command})
        case {"reply": body} if message := message_in(body):
            return "\n".join(f"> {call}" for call in calls_text(message))
        case {"session": str(session), "input": str(typed)}:
            return f"{session}> {typed}"
        case {"patch": str(patch)}:
            return patch
        case {"sequence": list(steps)}:
            return "\n".join(map(_as_typed, steps))
    return label(action)


def _say_indented(text: str, style: str = "", margin: str = "  ") -> None:
    """The margin keeps what a guest or a model wrote from passing for a heading."""
    if text := text.replace("\r\n", "\n").rstrip("\n"):
        say(indent(text, margin), style)
