"""treesearch transcript and diff: what led to a node, and what it changed."""

import re
import shlex
import sys
from collections.abc import Iterator
from textwrap import indent
from typing import Annotated, Any

import typer

from api.cli.options import Commands, NodeName, find_node
from api.cli.output import print_json, say, show, stderr, warn
from treesearch import Client, InvalidRequest, Node, Observation
from treesearch.display import score, size
from treesearch.models.agent_calls import message_in
from treesearch.models.conversations import reply_of
from treesearch.models.formatting import calls_text, label, observation_text, text_since_reply
from treesearch.models.records import ChangedFile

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
    rows = [(each.status, each.path, size(each.size), ", ".join(_notes(each))) for each in changes.files]
    show(changes, ["status", "path", "size", "notes"], rows)
    if sys.stdout.isatty():
        for line in f"\n{changes.patch}".split("\n")[:-1]:
            say(_unquoted(line), _PATCH_STYLES.get(line[:1], ""))
    if changes.truncated:
        warn("the diff is too large to show whole; --path narrows it")


def _notes(file: ChangedFile) -> Iterator[str]:
    """What the patch does not tell."""
    for name in ("type", "target", "owner", "mode") if file.before else ():
        if (old := getattr(file.before, name)) != (new := getattr(file, name)):
            yield f"mode {old:o} → {new:o}" if name == "mode" else f"{name} {old or 'none'} → {new or 'none'}"
    if file.type != "file" and not file.before:
        yield f"a link to {file.target}" if file.target else "not a regular file"
    if file.binary or file.left_out:
        yield "binary" if file.binary else "too large to show" if file.left_out == "too_large" else "past the limit"


def _unquoted(line: str) -> str:
    """Git spells a name's accents in octal."""
    if not line.startswith(("diff --git ", '--- "a/', '+++ "b/')):
        return line
    return re.sub(rb"\\([0-3][0-7]{2})", lambda code: bytes([int(code[1], 8)]), line.encode()).decode(errors="replace")


def _heading(node: Node) -> str:
    facts = [f"Step {node.depth}" if node.parent else "Start", f"node {node.id}"]
    facts += [f"reward {score(node.reward)}"] if node.reward is not None else []
    return ", ".join(facts + [mark for mark in (node.terminal, node.state) if mark not in (None, "ready") and mark])


def _say_action(action: dict[str, Any], seen: Observation | None) -> None:
    steps = action.get("sequence")
    if steps and seen and seen.steps:
        _say_indented(f"[{seen.dropped} earlier actions are not kept]" if seen.dropped else "")
        for step, its_own in zip(steps, seen.steps, strict=False):
            _say_action(step, its_own)
        for step in steps[len(seen.steps) :]:
            _say_indented(f"[not run] {label(step)}", "dim")
    else:
        _say_indented(_as_typed(action), "cyan")
        told = observation_text(seen) if not seen or seen.request is None else text_since_reply(seen.request)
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
