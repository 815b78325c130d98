import json
import os
import pty
import subprocess
from contextlib import suppress

from tests.servers import COMMAND, cli


def on_a_terminal(client, *arguments, typed=""):
    ours, theirs = pty.openpty()
    os.write(ours, typed.encode())
    env = os.environ | {"TREESEARCH_URL": client.url, "TREESEARCH_API_KEY": client.api_key, "COLUMNS": "150"}
    printed = b""
    streams = {"stdout": theirs} | ({"stdin": theirs, "stderr": theirs} if typed else {"stdin": subprocess.DEVNULL})
    with subprocess.Popen([COMMAND, *arguments], **streams, env=env), open(ours, "rb", buffering=0) as screen:
        os.close(theirs)
        with suppress(OSError):
            while chunk := screen.read(4096):
                printed += chunk
    return printed.decode()


def test_the_verbs_by_hand(client):
    def run(*arguments):
        return json.loads(cli(*arguments, client=client, check=True).stdout)

    root = run("tree", "by hand")["root"]
    first, second = (result["node"] for result in run("expand", "by hand", "echo one", "exit 2")["results"])
    assert (first["parent"], first["observation"]["stdout"], second["observation"]["exit_code"]) == (root, "one\n", 2)
    [box] = run("branch", first["id"])["sandboxes"]
    assert run("rollback", box["id"][:8], second["id"])["node"] == second["id"]
    assert run("prune", first["id"])["nodes"] == 1
    assert "by hand" in [tree["name"] for tree in run("tree")["trees"]]
    client.sandbox(box["id"]).close()

    table = on_a_terminal(client, "expand", "by hand", r"printf '[bold]\033]0;title\007'")
    assert "exit" in table and r"[bold]\x1b]0;title\x07" in table
    assert "pruned" in on_a_terminal(client, "tree", "by hand")


def test_pruning_to_the_best_keeps_the_node_that_the_tree_calls_best(client, tree):
    first, other = tree.root.expand(["true", "true"])
    [deeper] = other.expand(["true"])
    for node in (deeper, first):
        node.update(reward=2 / 3)
    assert json.loads(cli("prune", tree.name, "--keep-best", 1, client=client).stdout)["nodes"] == 2
    assert (tree.refresh().best, first.refresh().state) == (first.id, "ready")
    assert "0.666667 " in on_a_terminal(client, "tree", tree.name)


def test_errors_are_one_line_with_the_fix(client):
    unknown, unserved = cli("prune", "nothing", client=client), cli("tree")
    assert (unknown.returncode, unknown.stderr.count("\n")) == (1, 1) and "no node or tree 'nothing'" in unknown.stderr
    assert unserved.returncode == 1 and "treesearch serve" in unserved.stderr


def test_doctor_forks_a_guest_and_names_the_fix_for_what_fails(tmp_path):
    healthy = cli("doctor", "--data-dir", tmp_path)
    assert healthy.returncode == 0
    assert {finding["check"]: finding["status"] for finding in json.loads(healthy.stdout)}["fork"] == "ok"
    (tmp_path / "file").touch()
    sick = cli("doctor", "--data-dir", tmp_path / "file" / "data", env={"PATH": "/nowhere"})
    failed = {finding["check"]: finding["fix"] for finding in json.loads(sick.stdout) if finding["status"] == "failed"}
    assert sick.returncode == 1
    assert "qemu-system-x86" in failed["qemu-system-x86_64"] and "--data-dir" in failed["data directory"]
