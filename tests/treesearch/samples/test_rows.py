"""Which tokens a row has and which it masks, and rows as files."""

import json

import pytest
from pyarrow import parquet

from tests.servers import cli
from treesearch import AsyncClient, InvalidRequest, NoReward, NotFound
from treesearch.algorithms import Search, rollouts

A, B, C = b"abc"


def step(parent, **metadata):
    return parent.expand([{"noop": True, "metadata": metadata}])[0]


def test_a_row_masks_what_the_model_was_shown_and_what_another_row_trains(client, grow):
    tree, nodes = grow({"ab": 1, "ac": 0})
    nodes["ab"].update(terminal="terminated")
    nodes["ac"].update(terminal="truncated")
    first, second = client.samples(tree, advantage="bpo")
    assert first == {
        "prompt_ids": [0],
        "response_ids": [A, 1, B],
        "response_mask": [1, 0, 1],
        "logprobs": [-0.25, 0, -0.25],
        "advantages": [0, 0, 1],
        "nodes": [nodes["a"].id, nodes["ab"].id],
        "reward": 1,
        "ending": "terminated",
        "tree": tree.id,
        "leaf": nodes["ab"].id,
    }
    assert (second["response_ids"], second["response_mask"], second["ending"]) == ([A, 1, C], [0, 0, 1], "truncated")
    assert client.samples(tree.name, shared_prefix="each")[1]["response_mask"] == [1, 0, 1]


def test_a_fault_is_masked_and_moves_no_baseline(client, grow):
    tree, nodes = grow({"aa": 0, "ab": 1, "c": 0, "d": None})
    nodes["aa"].update(terminal="errored")
    rows = client.samples(tree, advantage="bpo")
    assert [(row["ending"], row["reward"], row["response_mask"], row["advantages"]) for row in rows] == [
        ("errored", None, [0, 0, 0], [0, 0, 0]),
        ("open", 1, [1, 0, 1], [1, 0, 1]),
        ("open", 0, [1], [-1]),
        ("open", None, [0], [0]),
    ]


def test_an_episode_whose_guest_died_does_not_count_as_its_last_score(client, tree, tmp_path):
    def policy(node, index):
        tokens = {"kept": 0, "prompt_ids": [1], "completion_ids": [2]}
        crashes = node.metadata.get("episode") == 0
        action = {"run": "echo c > /proc/sysrq-trigger"} if crashes else {"noop": True}
        return action | {"metadata": {"tokens": tokens, "episode": node.metadata.get("episode", index)}}

    def scorer(node):
        if (node.depth, node.metadata["episode"]) == (2, 1):
            raise NoReward("no score")
        return 0

    assert len(rollouts(Search(tree, policy, scorer), 3, length=2).faults) == 2
    tree.save(tmp_path / "tree")
    for each in tree, client.load_tree(tmp_path / "tree", f"{tree.id} again"):
        found = sorted((row["ending"], row["reward"], row["response_mask"]) for row in client.samples(each))
        assert found == [("errored", None, [0]), *[("truncated", 0, [1])] * 2, ("unfinished", None, [0])]


def test_the_released_metadata_is_read_and_a_prompt_that_does_not_extend_starts_a_row(client, tree):
    one = step(tree.root, prompt_token_ids=[1, 2], completion_token_ids=[3, 4], logprobs=[-1, -2])
    by_hand = step(one, tokens=12)
    two = step(by_hand, prompt_token_ids=[1, 2, 3, 4, 5], completion_token_ids=[6], logprobs=[-3])
    retokenised = step(two, prompt_token_ids=[1, 2, 34, 5, 6, 7], completion_token_ids=[8])
    last = step(retokenised, tokens={"kept": 7, "prompt_ids": [9], "completion_ids": [10, 11], "logprobs": [None, -4]})
    last.update(reward=2)
    names = "prompt_ids", "response_ids", "response_mask", "logprobs", "advantages", "nodes", "reward"
    assert [[*map(row.get, names)] for row in client.samples(tree, advantage=lambda group: [[1, 2, 3, 4, 5]])] == [
        [[1, 2], [3, 4, 5, 6], [1, 1, 0, 1], [-1, -2, 0, -3], [1, 1, 0, 3], [one.id, two.id], 2],
        [
            [1, 2, 34, 5, 6, 7],
            [8, 9, 10, 11],
            [1, 0, 0, 1],
            [None, 0, 0, -4],
            [4, 0, 0, 5],
            [retokenised.id, last.id],
            2,
        ],
    ]


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"message": "hello"}, "no step of these trees has tokens"),
        ({"prompt_token_ids": [1], "completion_token_ids": [2, 3], "logprobs": [-1]}, "1 log-probabilities for 2"),
        ({"prompt_token_ids": [1], "completion_token_ids": ["a"]}, "bad tokens in completion_ids"),
        ({"tokens": {"kept": 5, "prompt_ids": [1], "completion_ids": [2]}}, "keeps 5 tokens of a path that has 0"),
    ],
)
def test_tokens_that_cannot_be_right_are_refused(client, tree, metadata, message):
    step(tree.root, **metadata).update(reward=1)
    with pytest.raises(InvalidRequest, match=message):
        client.samples(tree)


async def test_another_score_and_options_that_make_no_sense(client, grow):
    tree, nodes = grow({"a": 1, "b": 0})
    nodes["a"].update(scores={"style": 2})
    nodes["b"].update(scores={"style": 5})
    async with AsyncClient(client.url, client.api_key) as awaited:
        rows = await awaited.samples([tree, tree.id], advantage="BPO", score="style")
    assert [(row["reward"], row["advantages"]) for row in rows] == [(2, [-3]), (5, [3])]
    with pytest.raises(NotFound, match="among reward, style"):
        client.samples(tree, score="stile")
    for options in {"advantage": "ppo"}, {"shared_prefix": "twice"}, {"gamma": 2}, {"gamma": float("nan")}:
        with pytest.raises(InvalidRequest, match=next(iter(options))):
            client.samples(tree, **options)
    assert client.samples([]) == client.samples(client.tree()) == []


def test_the_files_hold_the_same_rows(client, grow, tmp_path):
    run = tmp_path.name
    trees = [grow({"ab": 1, "ac": 0, "d": None}, metadata={"run": run, "task": task})[0] for task in "xy"]
    trees.sort(key=lambda tree: tree.name)
    rows = client.samples(trees, advantage="gigpo", gamma=0.5, shared_prefix="each")
    options = "--run", run, "--advantage", "gigpo", "--gamma", 0.5, "--shared-prefix", "each"
    assert [*map(json.loads, cli("export", *options, "-f", "samples", client=client).stdout.splitlines())] == rows
    assert cli("export", *options, "-o", tmp_path / "rows.PARQUET", client=client).returncode == 0
    assert parquet.read_table(tmp_path / "rows.PARQUET").to_pylist() == rows and len(rows) == 6

    file = tmp_path / "rows.jsonl"
    assert client.export_samples(trees[0], file) == 3
    with pytest.raises(NotFound):
        client.export_samples(trees, file, score="none")
    assert [*map(json.loads, file.read_text().splitlines())] == client.samples(trees[0])
    options = grow({"a": 1})[0].id, "--group", trees[1].id, "-f", "samples", "--advantage", "bpo"
    assert json.loads(cli("export", *options, client=client).stdout.splitlines()[0])["advantages"] == [0.5]
    refused = cli("export", trees[0].id, "--advantage", "bpo", client=client)
    assert refused.returncode and "options of samples, not of jsonl" in refused.stderr
