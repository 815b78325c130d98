import subprocess
import sys
from pathlib import Path

import pytest

import treesearch
from tests.servers import wait_for_exit


async def test_the_async_client_has_the_same_verbs(client):
    async with treesearch.AsyncClient(client.url, client.api_key) as ours:
        tree = await ours.tree()
        a, b = await tree.root.expand(["echo a > /f", "echo b > /f"])
        async with (await a.branch())[0] as box:
            await box.run("rm /f")
            assert (await box.checkpoint()).parent == a.id
            await box.rollback(b)
            assert await box.read("/f") == b"b\n"
        assert (await a.prune()).nodes == 2
        assert [node.state async for node in tree.nodes()].count("ready") == 2
        with pytest.raises(treesearch.NotFound):
            await b.read("/missing")


def test_any_name_opens_the_same_tree_again(client):
    for name in ("a/b c?d#e%", "..", "naïve 🌳"):
        assert client.tree(name).id == client.tree(name, template="base").id == client.get_tree(name).id
    with pytest.raises(treesearch.NotFound, match="no template 'nope'"):
        client.tree(template="nope")


def test_a_single_server_lists_itself_and_cannot_be_drained(client):
    [before] = client.hosts()
    with client.start():
        [host] = client.hosts()
    assert (host.state, host.sandboxes, host.status.pid) == ("ready", before.sandboxes + 1, client.server()["pid"])
    for verb, name in ((client.drain, host.name), (client.undrain, host.id)):
        with pytest.raises(treesearch.InvalidRequest, match="--ray"):
            verb(name)
    with pytest.raises(treesearch.NotFound, match="no host 'nope'"):
        client.drain("nope")


def test_no_server_is_a_typed_error():
    with pytest.raises(treesearch.Unreachable, match="treesearch serve"):
        treesearch.Client("http://127.0.0.1:1", "key").trees()


def test_a_wrong_setting_is_named():
    with pytest.raises(treesearch.InvalidRequest, match="max_froks"), treesearch.local(max_froks=3):
        pass


def test_a_trainer_may_have_modules_named_like_ours_and_its_server_dies_with_it(tmp_path):
    for name in ("api", "storage", "vmm", "envd"):
        (tmp_path / f"{name}.py").write_text("MINE = True")
    (tmp_path / "train.py").write_text(
        "import sys, treesearch\n"
        "assert not {'api', 'storage', 'vmm', 'envd', 'numpy', 'fastapi'} & set(sys.modules)\n"
        "import api, storage\n"
        "with treesearch.local() as client:\n"
        "    [child] = client.tree().root.expand(['echo ran'])\n"
        "    print(api.MINE, child.observation.stdout.strip(), client.server()['pid'], flush=True)\n"
        "    input()\n"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "train.py"], cwd=tmp_path, **pipes) as trainer:
        mine, ran, pid = trainer.stdout.readline().split()
        opened = [path.resolve() for path in Path(f"/proc/{pid}/fd").iterdir()]
        [data_dir] = {path.parent for path in opened if path.name == "lineage.db"}
        trainer.kill()
    wait_for_exit([int(pid)])
    assert (mine, ran) == ("True", "ran")
    assert not data_dir.exists()
