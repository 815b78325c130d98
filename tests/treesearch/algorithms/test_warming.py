"""A search has forks warmed while its policy thinks."""

import threading

import pytest

from tests.servers import keeps_hot_vms
from treesearch import InvalidRequest, Node
from treesearch.algorithms import Search, beam, search


@pytest.fixture
def warmed(monkeypatch):
    """It is released as each request to warm is answered."""
    answered, warm = threading.Semaphore(0), Node.warm

    def noting(*arguments, **options):
        try:
            warm(*arguments, **options)
        finally:
            answered.release()

    monkeypatch.setattr(Node, "warm", noting)
    return answered


def starts(tree, start, policy, width):
    """How each of `width` steps from `start` began, whose policies were all called at once."""
    limited = Search(tree, lambda node, _: policy() if node == start else None, lambda _: 0, start=start)
    outcome = beam(limited, branching=width, prune=False)
    assert [node.observation.stdout for node in outcome.leaves] == ["done\n"] * width and not outcome.faults
    return sorted(node.timings.start for node in outcome.leaves)


def test_each_slow_call_of_the_policy_gets_a_fork_and_a_hot_vm_counts(client, tree, warmed):
    [start], together = tree.root.expand(["true"]), threading.Barrier(2)

    def policy():
        assert warmed.acquire(timeout=120)
        together.wait(120)
        return "echo done"

    assert starts(tree, start, policy, 2) == ["hot" if keeps_hot_vms(client) else "warmed", "warmed"]
    assert start.expand(["true"])[0].timings.start == "cold"


def test_a_policy_that_answers_at_once_has_nothing_warmed(tree, warmed, monkeypatch):
    monkeypatch.setattr(search, "_WARM_AFTER_SECONDS", 60)
    starts(tree, tree.root, lambda: "echo done", 1)
    assert not warmed.acquire(blocking=False)


def test_a_server_that_refuses_to_warm_does_not_fail_a_search(tree, monkeypatch):
    refused = threading.Event()

    def warm(*_, **__):
        refused.set()
        raise InvalidRequest("up_to: unknown field")

    monkeypatch.setattr(Node, "warm", warm)
    starts(tree, tree.root, lambda: refused.wait(120) and "echo done", 1)
