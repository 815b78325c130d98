"""Random bursts of concurrent verbs, with collection and restarts, held against a dictionary."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import treesearch
from tests.witness import LOOK, after, bump, seen_from, started

VERBS = ["expand", "expand", "expand", "branch", "checkpoint", "rollback", "prune", "drop", "gc"]
MOVES = st.tuples(st.sampled_from(VERBS), st.integers(0, 99), st.integers(1, 99))
BURSTS = st.lists(st.lists(MOVES, min_size=2, max_size=4), min_size=8, max_size=12)


def work(step):
    """Some steps make a copy that others have made too, and so share layers. Any damage to it shows in the output."""
    copy = "rm -f /copy; cp /bin/bash /copy; " if step % 3 == 0 else ""
    return f"[ ! -e /copy ] || cmp /bin/bash /copy 2>&1; {copy}{bump(step)}"


class Model:
    """Each node's steps and parent, and each sandbox's steps. What a racing prune got is read from the server."""

    def __init__(self, server):
        self.server = server
        self.tree = server.client.tree()
        self.first = started(self.tree.root).update(pinned=True).id
        self.steps, self.parents, self.boxes = {self.first: ()}, {}, {}
        self.ready, self.may_go, self.must_go = {self.first}, set(), set()

    def burst(self, moves):
        nodes, idle_boxes, calls = list(self.steps), list(self.boxes), []
        for verb, pick, step in moves:
            node = nodes[-1 - pick % len(nodes)]
            if verb not in ("checkpoint", "rollback"):
                calls.append(partial(getattr(self, verb), node, step))
            elif idle_boxes:
                calls.append(partial(getattr(self, verb), idle_boxes.pop(pick % len(idle_boxes)), node, step))
        stood_on = self.stood_on()
        with ThreadPoolExecutor(4) as pool:
            for call, outcome in [(call, pool.submit(call)) for call in calls]:
                if not isinstance(outcome.exception(), treesearch.NodePruned):
                    outcome.result()
                else:
                    assert self.server.client.node(call.args[-2]).state == "pruned"
        self.settle(stood_on)

    def settle(self, stood_on_before):
        found = {node.id: node for node in self.server.client.get_tree(self.tree.id).nodes() if node.parent}
        assert found.keys() == self.steps.keys()
        assert all(found[node].parent == parent for node, parent in self.parents.items())
        ready = {node.id for node in found.values() if node.state == "ready"}
        assert self.stood_on() | {self.first} <= ready <= self.ready
        assert all(self.lineage(node) & self.may_go for node in self.ready - ready)
        assert not (self.must_go - stood_on_before - self.stood_on() - {self.first}) & ready
        self.ready, self.may_go, self.must_go = ready, set(), set()

    def stood_on(self):
        return {self.server.client.sandbox(box).node for box in self.boxes}

    def lineage(self, node):
        return {node} | (self.lineage(self.parents[node]) if node in self.parents else set())

    def add(self, node, steps):
        assert node.observation.stdout == after(*steps)
        self.parents[node.id], self.steps[node.id] = node.parent, steps
        self.ready.add(node.id)

    def expand(self, node, step):
        self.add(self.server.client.node(node).expand([work(step)])[0], (*self.steps[node], step))

    def branch(self, node, _):
        self.boxes[self.server.client.node(node).branch()[0].id] = self.steps[node]

    def checkpoint(self, box, _, step):
        self.boxes[box] += (step,)
        self.server.client.sandbox(box).run(work(step))
        self.add(self.server.client.sandbox(box).checkpoint(), self.boxes[box])

    def rollback(self, box, node, _):
        self.server.client.sandbox(box).rollback(node)
        self.boxes[box] = self.steps[node]

    def prune(self, node, _):
        self.may_go.add(node)
        self.must_go |= {each for each in list(self.steps) if node in self.lineage(each)}
        self.server.client.node(node).prune()

    def drop(self, node, _):
        self.may_go.add(node)
        self.must_go.add(node)
        self.server.client.node(node).prune(subtree=False)

    def gc(self, *_):
        self.server.client.gc()

    def restart(self):
        self.server.stop()
        self.server.start()
        for box, steps in self.boxes.items():  # A stopping server leaves each running sandbox at a new node.
            node = self.server.client.node(self.server.client.sandbox(box).node)
            if node.id not in self.steps:
                self.parents[node.id], self.steps[node.id] = node.parent, steps
                self.ready.add(node.id)

    def finish(self):
        client = self.server.client
        assert all(seen_from(client.node(node)) == after(*self.steps[node]) for node in self.ready)
        assert client.check().problems == []
        for box, steps in self.boxes.items():
            assert client.sandbox(box).run(LOOK).stdout == after(*steps)
        for box in self.boxes:
            client.sandbox(box).close()
        client.get_tree(self.tree.id).delete()


@pytest.mark.slow
def test_concurrent_verbs_follow_the_model(server):
    server.start()
    empty = server.stored_bytes()

    @settings(max_examples=4, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
    @given(BURSTS, st.sets(st.integers(2, 11), max_size=2))
    def follow(bursts, restarts):
        model = Model(server)
        for number, burst in enumerate(bursts):
            if number in restarts:
                model.restart()
            model.burst(burst)
        model.finish()
        server.client.gc()
        assert server.stored_bytes() == empty

    follow()
