"""A search as it grows: a live tree on a terminal, and a line for each node in a pipe."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice

from rich.console import Group
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from api.cli.output import console, say
from treesearch import Node, Tree
from treesearch.display import plain, plural


@dataclass
class _LiveTree:
    root: Node
    labels: dict[str, Text]
    nodes: dict[str, Node] = field(default_factory=dict)
    spinner: Spinner = field(default_factory=lambda: Spinner("dots"))

    def render(self) -> Group:
        """As much as fits the screen: the path to the best node, the newest nodes, then the better ones."""
        nodes = dict(self.nodes)
        ranked = sorted(nodes.values(), key=lambda node: (-(node.reward or 0), node.depth))
        room, shown = max(console.height - 4, 4), dict[str, Node]()

        def ancestry(node: Node | None) -> Iterator[Node]:
            while node:
                yield node
                node = nodes.get(node.parent or "")

        for node in (*ranked[:1], *islice(reversed(nodes.values()), 3), *ranked[:room]):
            if len(more := shown | {each.id: each for each in ancestry(node)}) <= room:
                shown = more
        children = defaultdict(list)
        for node in sorted(shown.values(), key=lambda node: node.created):
            children[node.parent].append(node)
        best = {node.id for node in ancestry(ranked[0] if ranked else None)}

        def lines(parent: Node, indent: str) -> Iterator[Text]:
            for child in children[parent.id]:
                last, label = child is children[parent.id][-1], self.labels[child.id].copy()
                label.stylize("bold green" if child.id in best else "dim" if child.terminal else "")
                yield Text(indent + ("└─ " if last else "├─ ")) + label
                yield from lines(child, indent + ("   " if last else "│  "))

        text = Text("\n", no_wrap=True, overflow="ellipsis").join([self.labels[self.root.id], *lines(self.root, "")])
        hidden = len(nodes) - len(shown)
        self.spinner.update(text=plural(len(nodes), "node") + (f", {hidden} not shown" if hidden else ""))
        return Group(text, self.spinner)


class _NodeNumbers:
    """A node's place among all that its tree has made, which is its number in the browser too."""

    def __init__(self, tree: Tree) -> None:
        self._tree, self._cursor, self._numbers = tree, 0, dict[str | None, int]()

    def of(self, node: Node) -> int:
        while node.id not in self._numbers and (events := self._tree.events(self._cursor)):
            self._cursor = events[-1].cursor
            for event in events:
                if event.type == "node":
                    self._numbers.setdefault(event.node, len(self._numbers))
        return self._numbers[node.id]


@contextmanager
def live_tree(tree: Tree, root: Node, label: Callable[[Node], str]) -> Iterator[Callable[[Node], None]]:
    """Gives a search its `on_node`."""
    view = _LiveTree(root, {root.id: plain(label(root))})
    numbers = _NodeNumbers(tree)

    def add(node: Node) -> None:
        view.labels[node.id] = plain(label(node))
        view.nodes[node.id] = node
        if not console.is_terminal:
            say(f"node {numbers.of(node):<3} depth {node.depth}  {view.labels[node.id]}")

    if console.is_terminal:
        with Live(console=console, get_renderable=view.render, refresh_per_second=4):
            yield add
    else:
        yield add
