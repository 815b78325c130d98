"""The five verbs, each on a guest with a live process, and each in a tree of its own so that it fails alone."""

from contextlib import suppress

from treesearch import Client, NodePruned
from treesearch.doctor.findings import CheckFailed, require
from treesearch.doctor.guests import add, counter_node, output, require_sum, run, run_in_fork, steps


def expand(client: Client) -> str:
    children = steps(counter_node(client), add(1), add(2))
    for number, child in enumerate(children, 1):
        require_sum(output(child.observation), [number], "in a child")
    require_sum(run_in_fork(children[0], add(10)), [1, 10], "in a grandchild")
    return "two children and a grandchild went on from a live process"


def branch(client: Client) -> str:
    one, two = counter_node(client).branch(2)
    with one, two:
        require_sum(run(one, add(1)), [1], "in a sandbox")
        require_sum(run(two, add(2)), [2], "in its sibling")
        require_sum(run(one, add(10)), [1, 10], "at a sandbox's second command")
    return "two sandboxes went on from a live process, each on its own"


def checkpoint(client: Client) -> str:
    with counter_node(client).branch()[0] as box:
        run(box, add(1))
        node = box.checkpoint()
        require_sum(run(box, add(10)), [1, 10], "after a checkpoint")
    require_sum(run_in_fork(node, add(100)), [1, 100], "in a fork of a checkpoint")
    return "the sandbox ran on, and the node kept the moment of its capture"


def rollback(client: Client) -> str:
    [node] = steps(counter_node(client), add(1))
    with node.branch()[0] as box:
        run(box, add(10))
        box.rollback(node)
        require_sum(run(box, add(100)), [1, 100], "after a rollback")
    return "a process and a file were put back as they had been"


def prune(client: Client) -> str:
    [parent] = steps(counter_node(client), add(1))
    [kept] = steps(parent, add(10))
    require(parent.prune(subtree=False).bytes_freed, "a prune freed nothing")
    with suppress(NodePruned):
        steps(parent, "true")
        raise CheckFailed("a pruned node could still be expanded")
    for child in steps(kept, add(100), add(100)):  # At most one finds a hot VM, so the other reads the store.
        require_sum(output(child.observation), [1, 10, 100], "below a pruned node")
    return "a node was freed, and its child still restores"
