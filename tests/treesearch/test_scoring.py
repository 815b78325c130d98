"""Search state on the server."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import treesearch


@pytest.fixture
def family(tree):
    left, right = tree.root.expand([{"run": "echo same > /f", "prior": 0.7, "metadata": {"a": 1}}, "echo same > /f"])
    [leaf] = left.expand(["echo other > /f"])
    return tree.root, left, right, leaf


def test_scores_and_metadata(tree, family):
    _, left, right, _ = family
    left.update(reward=0.5, scores={"tests": 3}, estimate=0.1, metadata={"b": 2}).update(scores={"style": 1})
    assert (left.reward, left.prior, left.estimate) == (0.5, 0.7, 0.1)
    assert (left.scores, left.metadata) == ({"tests": 3, "style": 1}, {"a": 1, "b": 2})
    right.update(reward=0.6)
    assert (tree.refresh().best, tree.best_reward) == (right.id, 0.6)
    assert right.update(reward=None).reward is None
    for bad in ({"reward": float("nan")}, {"scores": {"x": float("inf")}}, {"reward": "1"}, {"rewrad": 1}):
        with pytest.raises(treesearch.InvalidRequest):
            left.update(**bad)


def test_backups_are_atomic_and_count_once(family):
    root, left, right, leaf = family
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda i: leaf.backup(i % 20, key=f"visit {i % 20}"), range(60)))
    right.backup(1, discount=-1)
    assert [(node.refresh().visits, node.value) for node in (leaf, left, right)] == [(20, 9.5), (20, 9.5), (1, 1)]
    assert (root.refresh().visits, root.value) == (21, 9)
    with pytest.raises(treesearch.Conflict, match="already backed up"):
        leaf.backup(99, key="visit 0")


def test_leases_count_until_backed_up_released_or_expired(family):
    root, left, right, leaf = family
    first, second = leaf.lease(), right.lease()
    assert [node.refresh().pending for node in family] == [2, 1, 1, 1]
    leaf.backup(1, lease=first).backup(1, lease=first)
    right.release(second)
    assert (root.refresh().pending, root.visits) == (0, 1)
    leaf.lease(seconds=0.05)
    while left.refresh().pending:
        pass
    assert root.refresh().visits == 1


def test_links_make_a_dag_and_never_a_cycle(client, family):
    root, left, right, leaf = family
    assert [node.link_to(paths=["/f", "/none"]).link for node in (left, leaf, right)] == [None, None, left.id]
    for node, target in [(leaf, right), (leaf, root), (root, leaf), (left, left), (left, right)]:
        with pytest.raises(treesearch.Conflict, match="cycle"):
            node.link_to(target)
    with pytest.raises(treesearch.InvalidRequest, match="different trees"):
        leaf.link_to(client.tree().root)
    leaf.backup(1, path=[root, right, left, leaf])
    assert [node.refresh().visits for node in family] == [1, 1, 1, 1]
    with pytest.raises(treesearch.InvalidRequest, match="must lead"):
        leaf.backup(1, path=[root, right, leaf])


def test_a_terminal_node_is_not_expanded(tree):
    assert tree.root.update(terminal=True).terminal == "terminated"
    with pytest.raises(treesearch.NodeTerminal):
        tree.root.expand(["true"])


def test_a_spent_budget_says_which(client):
    tree = client.tree(budget={"nodes": 2})
    first, _, refused = tree.root.expand([{"run": "true", "cost": 2}] * 3, return_errors=True)
    assert isinstance(refused, treesearch.BudgetSpent) and "nodes" in str(refused)
    for name, limit in {"depth": 1, "cost": 4, "bytes": 1000, "seconds": 0.001}.items():
        tree.update(budget={name: limit})
        with pytest.raises(treesearch.BudgetSpent, match=name):
            first.expand(["true"])
    tree.update(budget={})
    assert first.expand(["true"])[0].depth == 2


def test_events_follow_a_cursor(tree):
    [made] = tree.events()
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(tree.events, made.cursor, wait=60)
        [child] = tree.root.expand(["true"])
        [event] = waiting.result()
    assert (event.type, event.node) == ("node", child.id)
    child.update(reward=1).backup(1).prune()
    assert [each.type for each in tree.events(event.cursor)] == ["update", "backup", "prune"]


def test_trainer_state_is_compare_and_set(tree):
    assert tree.load_state() == (b"", 0)
    assert tree.save_state(b"\0\xff", 0) == 1
    with pytest.raises(treesearch.Conflict, match="version 1"):
        tree.save_state(b"stale", 0)
    assert tree.load_state() == (b"\0\xff", 1)
