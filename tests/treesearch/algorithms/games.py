"""Small games whose right answers are known. Each step really runs in a VM, and the state is what it leaves there."""

from treesearch.algorithms import Score

MOVES = ["+3", "*2", "-1"]


def arithmetic(node, index):
    """From 1, by adding 3, doubling and taking 1."""
    if index < len(MOVES):
        return f"read n 2>/dev/null </n || n=1; echo $((n {MOVES[index]})) >/n; echo $((n {MOVES[index]}))"


def four_then_two(node, index):
    """Twelve nodes, to a depth of two."""
    if index < (2 if node.depth else 4):
        return arithmetic(node, index) or "echo 9 >/n; echo 9"


def number(node):
    return int(node.observation.stdout) if node.observation else 1


def near(target):
    return lambda node: Score(1 / (1 + abs(number(node) - target)), terminal=number(node) == target)


def nim(stones):
    """Two players take one or two stones in turn, and the last stone wins. Leave a multiple of three."""

    def policy(node, index):
        if index < min(2, number(node) if node.observation else stones):
            return f"read n 2>/dev/null </n || n={stones}; echo $((n - {index + 1})) >/n; echo $((n - {index + 1}))"

    return policy, lambda node: Score(1, terminal=True) if number(node) == 0 else Score()


def assert_counted_once(tree):
    """Every node has its own visit and its descendants', and no other."""
    nodes = list(tree.nodes())
    for node in nodes:
        assert node.visits == (node.depth > 0) + sum(child.visits for child in nodes if child.parent == node.id)
    assert sorted(event.node for event in tree.events() if event.type == "backup") == sorted(n.id for n in nodes[1:])
    assert len({(node.parent, str(node.action)) for node in nodes}) == len(nodes) == tree.refresh().spent.nodes + 1
