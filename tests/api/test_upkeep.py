"""Looking after a server from the command line."""

import json
import pty
import subprocess
from collections import Counter
from importlib.metadata import version

import httpx
import pytest
from typer.testing import CliRunner

import treesearch
from api.cli import app
from tests.api.test_cli import on_a_terminal
from tests.servers import cli

pytestmark = pytest.mark.slow

MIB = 1 << 20
NOOP = {"noop": True}


def run(client, *arguments):
    """In this process, which saves starting one. Returns the parsed output, and raises the command's error."""
    env = {"TREESEARCH_URL": client.url, "TREESEARCH_API_KEY": client.api_key}
    result = CliRunner().invoke(app, [*map(str, arguments)], env=env, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout) if result.stdout.startswith(("{", "[")) else result.stdout.strip()


def names(client):
    return {tree.name for tree in client.trees()}


@pytest.fixture
def guest_of(client):
    """A client with the key of a new project."""
    client.create_project("upkeep", max_bytes=1 << 30)
    with treesearch.Client(client.url, client.create_key("upkeep").key) as other:
        yield other
    client.delete_project("upkeep", force=True)


def test_the_version_needs_no_server():
    assert CliRunner().invoke(app, ["--version"]).stdout == f"treesearch {version('treesearch')}\n"


def test_a_new_tree_is_announced_and_only_a_person_is_asked(client):
    client.tree("weather")
    assert "though there is 'weather'" in on_a_terminal(client, "tree", "waether", typed="n\n")
    assert "waether" not in names(client)
    assert "Made the new tree 'waether'" in on_a_terminal(client, "tree", "waether", typed="y\n")
    ours, theirs = pty.openpty()
    with open(ours), open(theirs) as silent:
        script = cli("tree", "scripted", client=client, stdin=silent)
    assert json.loads(script.stdout)["name"] == "scripted" and "Made the new tree" in script.stderr


def test_a_typo_makes_no_data_directory(tmp_path):
    alone, typo = {"TREESEARCH_URL": None}, ["--data-dir", str(tmp_path / "typo")]
    for command in (["runs", "a"], ["compare", "a", "b"], ["export", "a"], ["regrade", "a"], ["delete", "a"], ["df"]):
        assert "is not a data directory" in str(CliRunner().invoke(app, command + typo, env=alone).exception)
    listed = CliRunner().invoke(app, ["runs", *typo], env=alone)
    assert (listed.exit_code, json.loads(listed.stdout), list(tmp_path.iterdir())) == (0, [], [])


def test_trees_and_runs_are_deleted_whole_or_not_at_all(client):
    kept, one, two = (
        client.tree(f"doomed {at}", metadata={"run": "doomed" if at else "doomed not"}) for at in range(3)
    )
    unstarted = client.tree("doomed (tasks not started)", metadata={"not_started": "doomed"})
    [child] = one.root.expand(["true"])
    before = names(client)
    with pytest.raises(treesearch.NotFound):
        run(client, "delete", one.name, "a typo")
    with two.root.branch()[0] as box:
        for deleting in (lambda: run(client, "delete", one.name, two.name), lambda: client.delete_run("doomed")):
            with pytest.raises(treesearch.Conflict, match=box.id):
                deleting()
    assert "Delete 'doomed 0'" in on_a_terminal(client, "delete", kept.name, typed="\n")
    assert names(client) == before

    deleted = run(client, "delete", "--run", "doomed")
    assert (deleted["nodes"], deleted["bytes_freed"]) == (4, child.size.stored)
    assert before - names(client) == set(deleted["trees"]) == {one.name, two.name, unstarted.name}
    assert "freed" in on_a_terminal(client, "delete", kept.id, kept.name, typed="y\n")
    assert kept.name not in names(client)
    with pytest.raises(treesearch.NotFound, match="no run"):
        client.delete_run("doomed")


def test_a_transcript_and_a_diff_show_a_guests_text_as_text(client, tree):
    line = r"printf '[bold]\033]0;title\007\nStep 9\n' | tee /tmp/$(printf 'a\033[2J')"
    [first] = tree.root.expand([{"run": line, "metadata": {"message": "I will\x1b[31m look"}}])
    [second] = first.expand([{"sequence": [{"run": "echo one"}, {"run": "echo two; exit 3"}]}])
    second.update(reward=0.5)
    assert [node["id"] for node in run(client, "transcript", second.id)["nodes"]] == [tree.root.id, first.id, second.id]

    told, changed = (on_a_terminal(client, *words) for words in (["transcript", second.id], ["diff", first.id]))
    for shown in (told, changed):
        assert r"[bold]\x1b]0;title\x07" in shown and "\x07" not in shown and "\x1b[2J" not in shown
    assert r"I will\x1b[31m look" in told and "\n    Step 9" in told and "reward 0.5" in told
    assert told.index("$ echo one") < told.index("    one") < told.index("$ echo two") < told.index("[exit code 3]")
    assert r"/tmp/a\x1b[2J" in changed


def test_a_nodes_id_may_be_cut_short_within_its_project(client, tree, guest_of):
    nodes = tree.root.expand([NOOP] * 17)
    short, [(shared, _)] = nodes[0].id[:9], Counter(node.id[0] for node in nodes).most_common(1)
    assert run(client, "expand", short.upper(), "true")["results"][0]["node"]["parent"] == nodes[0].id
    assert run(client, "export", tree.name, "-f", "atif", "--node", short)["trajectory_id"] == nodes[0].id
    assert run(client, "diff", nodes[1].id[:9], "--against", short, "--path", "/etc")["files"] == []
    with client.sandbox(run(client, "start", "-d", short)) as box:
        assert box.node == nodes[0].id
    with pytest.raises(treesearch.InvalidRequest, match=f"could be any of {shared}.*, {shared}.*type more"):
        run(client, "prune", shared)

    assert guest_of.node_ids(shared) == []
    with pytest.raises(treesearch.NotFound):
        run(guest_of, "transcript", short)
    named = client.tree(short)
    assert run(client, "transcript", short)["nodes"][0]["id"] == named.root.id


def test_a_project_sees_only_its_own_usage(client, tree, guest_of):
    [child] = guest_of.tree("theirs").root.expand(["true"])
    child.as_template("saved")
    usage, stored = run(guest_of, "df"), child.size.stored
    [project] = usage["projects"]
    assert (project["name"], project["tree_bytes"], project["max_bytes"]) == ("upkeep", stored, 1 << 30)
    assert [item["name"] for item in usage["largest"]] == ["theirs", "saved"] and usage["disk"] is None
    assert "1.0 GiB" in on_a_terminal(guest_of, "df")

    guest_of.get_tree("theirs").delete()
    [project] = guest_of.disk_usage().projects
    assert (project.tree_bytes, project.template_bytes) == (0, stored)
    assert project in (everything := client.disk_usage()).projects and everything.disk.total_bytes > stored


@pytest.mark.slow
def test_df_counts_gvisors_images_as_a_cache(server):
    client = server.start()
    client.tree(runtime="gvisor").root.expand(["true"])
    parts = {part.name: part.bytes for part in client.disk_usage().disk.parts}
    assert parts["scratch"] < 64 * MIB < parts["memory images"]


def test_df_adds_up_to_du_and_each_part_goes_as_it_says(server):
    def du():
        return int(subprocess.check_output(["du", "-sB1", server.data_dir]).split()[0])

    def parts(usage=None):
        server.wait_for_compression()
        return {part["name"]: part["bytes"] for part in (usage or run(client, "df"))["disk"]["parts"]}

    def fill(node, name):
        return node.expand([f"head -c 4M /dev/urandom > /dev/shm/{name}"])[0]

    client = server.start()
    empty, other = parts(), client.tree("other")
    saved = fill(client.tree("large").root, "a")
    saved.as_template("saved")
    for node in (fill(saved, "b"), saved):
        node.expand(["true"] * 2)
    httpx.post(f"{client.url}/v1/uploads", content=bytes(MIB), headers={"X-API-Key": client.api_key}).raise_for_status()
    full = parts()
    assert min(full["trees"], full["templates"] - empty["templates"]) > 4 * MIB and full["unreferenced blobs"] == 0
    assert full["uploads"] == MIB and full["memory images"] > 2 * 64 * MIB

    assert run(client, "delete", "large")["image_bytes_freed"] > 64 * MIB
    assert (parts()["trees"], parts()["templates"]) == (0, full["templates"])
    begun = client.tree("begun", "saved")
    client.delete_template("saved")
    run(client, "delete", begun.name, other.name)
    left = parts()
    assert left["memory images"] <= full["memory images"] / 2 and left["unreferenced blobs"] > 4 * MIB
    assert "memory images" in on_a_terminal(client, "df")

    stored, on_disk = server.stored_bytes(), server.disk_bytes()
    assert run(client, "gc")["bytes_freed"] == stored - server.stored_bytes()
    assert on_disk - server.disk_bytes() == pytest.approx(left["unreferenced blobs"], rel=0.01)
    assert (parts()["unreferenced blobs"], parts()["templates"]) == (0, empty["templates"])

    fill(client.tree().root, "c")
    server.kill()  # So that nothing changes between the two counts, and a crash's scratch files are among them.
    usage = json.loads(cli("df", "--data-dir", server.data_dir, env={"TREESEARCH_URL": ""}).stdout)
    assert sum(parts(usage).values()) == usage["disk"]["total_bytes"] and parts(usage)["scratch"]
    # The database's log and its index go when the command closes it.
    assert du() == pytest.approx(usage["disk"]["total_bytes"], abs=parts(usage)["database"])
