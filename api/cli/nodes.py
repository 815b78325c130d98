"""The verbs, for use by hand."""

import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from typing import Annotated

import typer

from api.cli.options import Commands, NodeName, Private, Runtime, SandboxName, Yes, find_node, find_sandbox
from api.cli.output import confirm, note, show
from treesearch import Client, Node, NotFound, Tree, TreesearchError
from treesearch.display import brief, size
from treesearch.models.formatting import label

commands = Commands()

_MAX_INDENT = 12


@commands.command()
def tree(
    client: Client,
    name: Annotated[str | None, typer.Argument(help="Made if it does not exist.")] = None,
    template: Annotated[str | None, typer.Option(help="For a new tree; base unless given.")] = None,
    runtime: Runtime = None,
    yes: Yes = False,
) -> None:
    """Show a tree's nodes or, with no name, list the trees."""
    if name is None:
        trees = client.trees()
        rows = [
            (t.name, t.root, t.template, t.runtime, t.spent.nodes + 1, size(t.spent.bytes), t.best_reward)
            for t in trees
        ]
        return show({"trees": trees}, ["name", "root", "template", "runtime", "nodes", "stored", "best reward"], rows)
    try:
        opened = client.get_tree(name)
    except NotFound:
        opened = _new_tree(client, name, template, runtime, yes)
    else:
        if template or runtime:
            opened = client.tree(opened.name, template, runtime=runtime)  # Which refuses any but its own.
    nodes = list(opened.nodes())
    data = opened.model_dump() | {"root": opened.root.id, "nodes": nodes}
    show(data, ["node", "state", "exit", "reward", "visits", "stored", "action"], _outline(nodes))


@commands.command()
def expand(
    client: Client,
    node: NodeName,
    lines: Annotated[
        list[str], typer.Argument(metavar="COMMAND...", help="Shell lines, each run in a fork of its own.")
    ],
    timeout: Annotated[float, typer.Option(help="Seconds for each command.")] = 60,
) -> None:
    """Run each command in a fork of a node, and keep each result as a child."""
    parent = find_node(client, node)
    results: Sequence[Node | TreesearchError] = parent.expand(lines, return_errors=True, timeout=timeout)
    data = [{"node": result} if isinstance(result, Node) else {"error": result.to_json()} for result in results]
    show({"results": data}, ["node", "exit", "stored", "ms", "output"], map(_result_row, results))
    if any(isinstance(result, TreesearchError) for result in results):
        raise typer.Exit(1)


@commands.command()
def branch(
    client: Client,
    node: NodeName,
    count: Annotated[int, typer.Option("--count", "-n", help="How many sandboxes.")] = 1,
    private: Private = None,
    key: Annotated[str | None, typer.Option(help="A retry under the same key gets the same sandboxes.")] = None,
) -> None:
    """Fork a node into live sandboxes."""
    sandboxes = find_node(client, node).branch(count, private=private, key=key)
    show({"sandboxes": sandboxes}, ["sandbox", "node"], [(sandbox.id, sandbox.node) for sandbox in sandboxes])


@commands.command()
def rollback(client: Client, sandbox: SandboxName, node: NodeName) -> None:
    """Put a sandbox on any node of its tree."""
    moved = find_sandbox(client, sandbox).rollback(find_node(client, node))
    show(moved, ["sandbox", "node"], [(moved.id, moved.node)])


@commands.command()
def prune(
    client: Client,
    node: NodeName,
    purge: Annotated[bool, typer.Option("--purge", help="Delete the records too.")] = False,
    keep_best: Annotated[int | None, typer.Option(help="Of a whole tree, keep the paths to this many nodes.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only tell what it would free.")] = False,
) -> None:
    """Free the snapshots of a node and all below it."""
    if keep_best is None:
        pruned = find_node(client, node).prune(purge=purge, dry_run=dry_run)
    else:
        pruned = client.get_tree(node).prune(keep_best=keep_best, purge=purge, dry_run=dry_run)
    show(pruned, ["nodes", "would free" if dry_run else "freed"], [(pruned.nodes, size(pruned.bytes_freed))])


def _new_tree(client: Client, name: str, template: str | None, runtime: str | None, yes: bool) -> Tree:
    # A script that reads the output has its user's terminal as standard input, and must not be asked.
    if not yes and sys.stdin and sys.stdin.isatty() and sys.stdout.isatty():
        alike = get_close_matches(name, [each.name for each in client.trees()], 1)
        confirm(f"There is no tree {name!r}{f', though there is {alike[0]!r}' if alike else ''}. Make it?")
    made = client.tree(name, template, runtime=runtime, on_log=note)
    note(f"Made the new tree {name!r}, from the template {made.template}. `treesearch delete` removes it.")
    return made


def _outline(nodes: list[Node]) -> Iterator[tuple[object, ...]]:
    children = defaultdict(list)
    for node in reversed(nodes):
        children[node.parent].append(node)
    waiting = children[None]
    while waiting:
        node = waiting.pop()
        waiting += children[node.id]
        action = "· " * min(node.depth, _MAX_INDENT) + brief(label(node.action))
        code = node.observation and node.observation.exit_code
        yield node.id, node.state, code, node.reward, node.visits, size(node.size.stored), action


def _result_row(result: Node | TreesearchError) -> tuple[object, ...]:
    if isinstance(result, TreesearchError):
        return result.type, None, None, None, result.message
    seen, timings = result.observation, result.timings
    assert seen
    took = round(timings.restore_ms + timings.run_ms + timings.capture_ms)
    code = "timed out" if seen.timed_out else seen.exit_code
    return result.id, code, size(result.size.stored), took, brief(seen.stdout + seen.stderr, 200)
