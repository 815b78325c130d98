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

from api.cli.common import console
from treesearch import Node
from treesearch.display import plain


@dataclass
class _Growth:
    root: Node
    labels: dict[str, Text]
    nodes: dict[str, Node] = field(default_factory=dict)
    spinner: Spinner = field(default_factory=lambda: Spinner("dots"))

    def picture(self) -> Group:
        """As much as fits the screen: the way to the best node, the newest nodes, then the better ones."""
        nodes = dict(self.nodes)
        ranked = sorted(nodes.values(), key=lambda node: (-(node.reward or 0), node.depth))
        room, shown = max(console.height - 4, 4), dict[str, Node]()

        def way(node: Node | None) -> Iterator[Node]:
            while node:
                yield node
                node = nodes.get(node.parent or "")

        for node in (*ranked[:1], *islice(reversed(nodes.values()), 3), *ranked[:room]):
            if len(more := shown | {each.id: each for each in way(node)}) <= room:
                shown = more
        children = defaultdict(list)
        for node in sorted(shown.values(), key=lambda node: node.created):
            children[node.parent].append(node)
        best = {node.id for node in way(ranked[0] if ranked else None)}

        def lines(parent: Node, indent: str) -> Iterator[Text]:
            for child in children[parent.id]:
                last, label = child is children[parent.id][-1], self.labels[child.id].copy()
                label.stylize("bold green" if child.id in best else "dim" if child.terminal else "")
                yield Text(indent + ("└─ " if last else "├─ ")) + label
                yield from lines(child, indent + ("   " if last else "│  "))

        text = Text("\n", no_wrap=True, overflow="ellipsis").join([self.labels[self.root.id], *lines(self.root, "")])
        hidden = len(nodes) - len(shown)
        self.spinner.update(text=f"{len(nodes)} nodes" + (f", {hidden} not shown" if hidden else ""))
        return Group(text, self.spinner)


@contextmanager
def growing(root: Node, label: Callable[[Node], str]) -> Iterator[Callable[[Node], None]]:
    """Gives a search its `on_node`."""
    growth = _Growth(root, {root.id: plain(label(root))})

    def add(node: Node) -> None:
        growth.labels[node.id] = plain(label(node))
        growth.nodes[node.id] = node
        if not console.is_terminal:
            say(f"node {len(growth.nodes):<3} depth {node.depth - root.depth}  {growth.labels[node.id]}")

    if console.is_terminal:
        with Live(console=console, get_renderable=growth.picture, refresh_per_second=4):
            yield add
    else:
        yield add


def say(text: str = "", style: str = "") -> None:
    console.print(plain(text), style=style, soft_wrap=True)
