import io
import json
import subprocess
from contextlib import closing
from statistics import fmean, pstdev

import networkx as nx
import pytest

import treesearch
from tests.servers import cli
from treesearch.exports.training import _apart


def test_jsonl_has_every_node_with_its_totals(search):
    rows = {row["id"]: row for row in search.tree.export_rows()}
    assert list(rows) == [node.id for node in search.tree.nodes()]
    root, a, b = rows[search.root.id], rows[search.a.id], rows[search.b.id]
    assert (root["leaves"], root["outcomes"], root["mean_reward"]) == (4, 3, pytest.approx(1.25 / 3))
    assert (a["reward"], a["mean_reward"], a["value"], a["parent_value"], a["root_value"]) == (0.9, 0.5, 1, 0.75, 0.75)
    assert a["metadata"] == search.a.metadata
    assert (b["state"], b["observation"]) == ("pruned", search.b.observation.model_dump())


def test_advantages(client, search):
    other = client.tree()
    other.root.update(reward=5)
    rows = {row["id"]: row for row in search.tree.export_rows("advantages", group=[other, other.name, search.tree])}
    assert rows.keys() == {search.a.id, search.b.id, search.a1.id, search.a2.id}
    best, own = rows[search.a1.id], [1, 0, 0.25]
    assert (best["advantage"], best["global_advantage"]) == pytest.approx((0.5, 1 - fmean(own)))
    intra, inter = ((1 - fmean(rewards)) / pstdev(rewards) for rewards in (own, [*own, 5]))
    assert (best["intra_tree_advantage"], best["grpo_advantage"]) == pytest.approx((intra, intra + inter))


def test_preferences_pair_siblings(search):
    pairs = {(row["chosen_node"], row["rejected_node"]) for row in search.tree.export_rows("preferences")}
    assert pairs == {(search.a.id, search.b.id), (search.a1.id, search.a2.id)}
    [wide] = search.tree.export_rows("preferences", min_gap=0.5)
    turns = [(message["role"], message["content"]) for message in wide["prompt"] + wide["chosen"]]
    assert turns == [("user", "Make it pass."), ("assistant", "Try a."), ("user", "a\n"), ("assistant", "echo one")]


@pytest.mark.parametrize(("high", "low", "gap", "apart"), [(0.3, 0.1, 0.2, True), (0.1 + 0.2, 0.3, 0, False)])
def test_rounding_neither_makes_nor_drops_a_pair(high, low, gap, apart):
    assert _apart(high, low, gap) == apart


def test_atif_tells_each_step_once(search):
    documents = {each["trajectory_id"]: each for each in search.tree.export_rows("atif")}
    assert documents.keys() == {search.b.id, search.a1.id, search.a2.id, search.a3.id}
    steps = [step for each in documents.values() for step in each["steps"]]
    fresh = [step["extra"]["node"] for step in steps if not step.get("is_copied_context")]
    assert sorted(fresh) == sorted(node.id for node in search.tree.nodes())
    [alone] = search.tree.export_rows("atif", node=search.a2)
    _, first, second = alone["steps"]
    assert first["metrics"] == {"completion_token_ids": [5, 7], "logprobs": [-0.5, -1]}
    assert (second["step_id"], second["observation"]["results"][0]["content"]) == (3, "two\n[exit code 3]")


def test_networkx_reads_the_graphml(search, tmp_path):
    search.tree.export("GraphML", tmp_path / "tree.graphml")
    graph = nx.read_graphml(tmp_path / "tree.graphml")
    assert (len(graph), graph.size(), graph.edges[search.a3.id, search.b.id]["kind"]) == (6, 6, "link")
    assert (graph.nodes[search.a2.id]["exit_code"], graph.nodes[search.a1.id]["reward"]) == (3, 1)
    assert '"quoted" ]]> \\N \\x1b\\x07 é' in graph.nodes[search.b.id]["action"]


def test_graphviz_draws_the_dot_as_text(search):
    search.tree.export("dot", text := io.BytesIO())
    drawn = json.loads(subprocess.run(["dot", "-Tjson"], input=text.getvalue(), capture_output=True, check=True).stdout)
    texts = [step["text"] for node in drawn["objects"] for step in node["_ldraw_"] if "text" in step]
    assert len(drawn["edges"]) == 6
    assert any(text.startswith("printf '\\033[31m<b>&amp;\\377\\n' # \"quoted\" ]]> \\N") for text in texts)


def test_an_export_is_of_one_moment(client):
    tree = client.tree()
    children = tree.root.expand([{"run": "true", "metadata": {"bulk": "x" * 4_000_000}}] * 4)
    with closing(tree.export_rows()) as rows:
        next(rows)
        tree.delete()
        assert {row["id"] for row in rows} == {child.id for child in children}


@pytest.mark.parametrize(
    ("format", "options", "advice"),
    [
        ("csv", {}, "graphml"),
        ("jsonl", {"min_gap": 1}, "option of preferences"),
        ("preferences", {"min_gap": float("nan")}, "finite"),
        ("atif", {"node": "nowhere"}, "no node"),
        ("advantages", {"group": "nowhere"}, "no tree 'nowhere'"),
    ],
)
def test_a_refusal_leaves_the_old_file(search, tmp_path, format, options, advice):
    (file := tmp_path / "old").write_text("kept")
    with pytest.raises(treesearch.TreesearchError, match=advice):
        search.tree.export(format, file, **options)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["kept"]


def test_command_line(client, search, tmp_path):
    piped = cli("export", search.tree.name, "--format", "preferences", "--min-gap", 0.5, client=client)
    assert json.loads(piped.stdout)["chosen_node"] == search.a1.id
    cli("export", search.tree.name, "-o", tmp_path / "tree.DOT", client=client, check=True)
    assert (tmp_path / "tree.DOT").read_text().startswith("digraph")
    refused = cli("export", search.tree.name, "-o", tmp_path / "missing" / "file", client=client)
    assert refused.returncode == 1 and "cannot write" in refused.stderr
