from concurrent.futures import ThreadPoolExecutor

import pytest

import treesearch
from tests.witness import after, bump, seen_from, started


def states(tree):
    return {node: node.state for node in tree.nodes()}


def ready(tree):
    return {node for node, state in states(tree).items() if state == "ready"}


def test_an_inner_node_outlives_its_siblings(client, tree):
    parent = started(tree.root)
    kept, *others = parent.expand([bump(1), bump(2), bump(3)])
    [leaf] = kept.expand([bump(10)])
    [nephew] = others[0].expand([bump(20)])
    assert [other.prune().nodes for other in others] == [2, 1]
    client.gc()
    assert [seen_from(node) for node in (leaf, leaf, kept)] == [after(1, 10), after(1, 10), after(1)]
    assert (nephew.refresh().state, nephew.observation.stdout) == ("pruned", after(2, 20))
    assert others[0].prune().model_dump() == {"nodes": 0, "bytes_freed": 0}
    for use in (lambda: nephew.expand(["true"]), nephew.branch, lambda: nephew.read("/log")):
        with pytest.raises(treesearch.NodePruned):
            use()


def test_pins_and_sandboxes_keep_their_nodes_and_purge_keeps_the_way_to_them(tree):
    parent = started(tree.root)
    pinned, stood_on, loser = parent.expand([bump(1), bump(2), bump(3)])
    pinned.update(pinned=True)
    with stood_on.branch()[0]:
        assert parent.prune(purge=True).nodes == 2
    assert states(tree) == {tree.root: "ready", parent: "pruned", pinned: "ready", stood_on: "ready"}
    assert [seen_from(pinned), seen_from(pinned), seen_from(stood_on)] == [after(1), after(1), after(2)]
    with pytest.raises(treesearch.NotFound):
        loser.refresh()


def test_dropping_inner_snapshots_frees_what_descendants_no_longer_need(server):
    client = server.start()
    tree, empty = client.tree(), server.stored_bytes()
    first = started(tree.root)
    overwrite = "dd if=/dev/urandom of=/dev/shm/data bs=64K count=64 conv=notrunc; "
    [second] = first.expand([overwrite + bump(1)])
    [third] = second.expand([overwrite + bump(2)])
    data, before = third.read("/dev/shm/data"), server.stored_bytes()
    freed = second.prune(subtree=False).bytes_freed
    assert freed == before - server.stored_bytes() > 3 << 20
    first.prune(subtree=False)
    server.stop()

    client = server.start()
    third = client.node(third.id)
    assert (third.read("/dev/shm/data"), seen_from(third)) == (data, after(1, 2))
    assert client.check().problems == []
    third.prune()
    assert (server.stored_bytes(), client.gc()) == (empty, 0)


def test_a_prune_overtakes_a_step_in_flight(server):
    client = server.start()
    tree, empty = client.tree(), server.stored_bytes()
    [parent] = tree.root.expand(["true"])
    with ThreadPoolExecutor(1) as pool:
        step = pool.submit(parent.expand, ["sleep 4"])
        while not (client.server()["running_vms"] or step.done()):
            pass
        parent.prune()
        assert isinstance(step.exception(), treesearch.NodePruned)
    assert (parent.children(), server.stored_bytes()) == ([], empty)


@pytest.fixture
def scored(tree):
    """The root has a, b and c. Below a are a1 and a2, and below b is b1."""
    a, b, c = tree.root.expand(["echo a > /f", "echo b > /f", "echo c > /f"])
    a1, a2 = a.expand(["echo 1 >> /f", "echo 2 >> /f"])
    [b1] = b.expand(["echo 1 >> /f"])
    for node, reward in {a: 0.8, a1: 0.9, a2: 0.1, b: 0.2, b1: 0.7}.items():
        node.update(reward=reward)
    return a, b, c, a1, a2, b1


def test_keep_the_best_paths_then_reroot(client, tree, scored):
    a, b, _, a1, _, b1 = scored
    origin = tree.root
    assert tree.prune(keep_best=2, dry_run=True).nodes == tree.prune(keep_best=2).nodes == 2
    assert ready(tree) == {origin, a, a1, b, b1}
    tree.prune(reroot=b)
    assert ready(tree) == {b, b1}
    assert (client.tree(tree.name).root, tree.origin, b1.read("/f")) == (b, origin.id, b"b\n1\n")


def test_a_byte_budget_drops_the_least_valuable(tree, scored):
    a, b, _, a1, _, b1 = scored
    before = tree.refresh().spent.bytes
    limit = sum(node.size.stored for node in (a, a1, b, b1))
    freed = tree.prune(max_bytes=limit).bytes_freed
    assert ready(tree) == {tree.root, a, a1, b, b1}
    assert tree.spent.bytes == before - freed <= limit
    tree.prune(max_bytes=tree.spent.bytes - 1)
    assert ready(tree) == {tree.root, a, a1, b1}
    assert [b1.read("/f"), b1.read("/f")] == [b"b\n1\n"] * 2


def test_deleting_a_tree(client, tree):
    [child] = tree.root.expand(["true"])
    with child.branch()[0], pytest.raises(treesearch.Conflict, match="sandboxes"):
        tree.delete()
    assert tree.delete().bytes_freed >= child.size.memory // 2
    with pytest.raises(treesearch.NotFound):
        client.get_tree(tree.name)


def test_a_prune_with_only_takes_nothing_that_was_not_named(tree):
    [leaf] = tree.root.expand([{"noop": True}])
    late, pinned = leaf.expand([{"noop": True}] * 2)
    pinned.update(pinned=True)
    with pytest.raises(treesearch.Conflict, match=f"would take 1 that `only` leaves out, such as {late.id}"):
        leaf.prune(only=[leaf])
    assert (leaf.refresh().state, leaf.prune(only=[leaf, late]).nodes) == ("ready", 2)
    with pytest.raises(treesearch.Conflict):  # A purge would take the records too.
        leaf.prune(purge=True, only=[leaf])
    assert leaf.prune(only=[]).nodes == 0 and len(leaf.children()) == 2
