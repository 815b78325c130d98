import io
import json
import re

import pytest

import treesearch
from treesearch import InvalidRequest, NoReward, NotFound
from treesearch.algorithms import Score, Search, beam, mcts

OLD = {"a": 1, "b": 0.25, "ba": 0.5, "bb": 0.75}
NEW = {"a": 0, "b": 0.5, "ba": 1, "bb": 0.25}


def policy(node, index):
    if (word := node.metadata.get("word", "") + "ab?"[min(index, 2)]) in OLD:
        return {"noop": True, "metadata": {"word": word, "message": word}}


def by(table):
    return lambda node: Score(table[node.metadata["word"]], terminal=node.metadata["word"] == "a" and table is OLD)


def searched(client, table):
    mcts(Search(tree := client.tree(), policy, by(table), parallel=1), discount=0.5)
    return tree


def words(tree):
    return {node.metadata.get("word", ""): node for node in tree.nodes()}


def statistics(tree):
    return {word: (it.reward, it.estimate, it.visits, it.value, it.terminal) for word, it in words(tree).items()}


def test_a_regraded_tree_is_as_if_it_had_been_searched_with_the_new_scorer(client):
    tree = searched(client, OLD)
    done = tree.regrade(by(NEW))
    assert (len(done.scored), done.pruned, done.faults) == (4, [], {})
    assert statistics(tree) == statistics(searched(client, NEW))
    assert (tree.best, tree.best_reward, tree.root.value) == (words(tree)["ba"].id, 1, (0.25 + 0.25 + 0.0625) / 4)
    words(tree)["ba"].backup(1, key=tree.best, discount=0.5)
    assert tree.refresh().root.visits == 4


def test_pruned_nodes_are_named_and_keep_no_old_score(client):
    tree = searched(client, OLD)
    (gone := words(tree)["a"]).update(scores={"reward": 1, "style": 3}).prune()
    assert tree.regrade(by(NEW)).pruned == [gone.id]
    assert (gone.refresh().reward, gone.estimate, gone.visits, gone.scores) == (None, None, 0, {"style": 3})
    assert (tree.root.visits, tree.best_reward) == (3, 1)
    for algorithm in (mcts, beam):
        assert algorithm(Search(tree, policy, None)).best.reward == 1 and tree.root.visits == 3


def test_a_node_that_could_not_be_scored_is_counted_once_when_a_search_scores_it(client):
    tree = searched(client, OLD)

    def flaky(node):
        if node.metadata["word"] == "ba":
            raise NoReward("no score")
        return by(NEW)(node)

    assert list(tree.regrade(flaky).faults) == [words(tree)["ba"].id] and tree.root.visits == 3
    mcts(Search(tree, policy, by(NEW)), discount=0.5)
    expected = statistics(searched(client, NEW))
    assert statistics(tree) == expected
    tree.regrade(by(NEW))
    assert statistics(tree) == expected


def test_a_scorer_that_fails_changes_nothing(client):
    tree = searched(client, OLD)
    before = statistics(tree)

    def broken(node):
        raise NoReward("no score")

    for scorer, error in [
        (lambda node: 1 / (node.metadata["word"] != "bb"), ZeroDivisionError),
        (lambda node: float("nan"), InvalidRequest),
        (broken, NoReward),
    ]:
        with pytest.raises(error):
            tree.regrade(scorer)
    assert statistics(tree) == before


def test_a_named_score_leaves_the_reward_and_every_export_can_use_it(client):
    tree, twin = searched(client, OLD), searched(client, NEW)
    before = statistics(tree)
    tree.regrade(by(NEW), name="v.2")
    assert statistics(tree) == before and words(tree)["ba"].scores == {"v.2": 1}

    def exported(tree, format, **options):
        tree.export(format, file := io.BytesIO(), **options)
        return file.getvalue().decode()

    for format, fields in {
        "jsonl": r'"(?:reward|estimate|\w*value|\w*mean_reward)":([^,}]+)',
        "atif": r'"(?:reward|value)":([^,}]+)',
        "preferences": r'"(?:content|\w+_score)":("\w{1,2}"|[\d.]+)',
        "advantages": r'advantage":([^,}]+)',
        "graphml": r'key="(?:reward|value|mean_reward)">([^<]+)',
        "dot": r"reward [\d.]+|penwidth",
        "html": r'"(?:reward|value)":(\[[^]]+])',
    }.items():
        named = re.findall(fields, exported(tree, format, score="v.2"))
        assert named == re.findall(fields, exported(twin, format)) != re.findall(fields, exported(tree, format)), format
    assert json.loads(exported(tree, "atif", score="reward").splitlines()[0])["extra"]["reward"] == 1
    with pytest.raises(NotFound, match=r"among reward, v\.2"):
        exported(tree, "jsonl", score="v3")


async def test_a_grade_in_an_awaited_scorer_does_not_touch_the_reward(client, tree):
    [child] = tree.root.expand(["touch /made"])
    child.update(reward=0.5)

    async def scorer(node):
        return (await node.grade("test -e /made")).reward

    async with treesearch.AsyncClient(client.url, client.api_key) as awaited:
        assert (await (await awaited.get_tree(tree.id)).regrade(scorer, name="made")).scored == [child.id]
    assert (child.refresh().reward, child.scores) == (0.5, {"made": 1})
