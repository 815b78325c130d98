"""Starting, stopping and crashing."""

import json
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

import treesearch
from tests.servers import cli, wait_for_exit
from tests.witness import LOOK, after, bump, seen_from, started


def test_a_restart_keeps_nodes_keys_and_live_sandboxes(server):
    client = server.start()
    parent = started(client.tree("kept").root)
    [child] = parent.expand([{"run": bump(1), "key": "once"}])
    [box] = child.branch()
    box.run(bump(2))
    assert server.stop() == 0
    assert server.processes() == {} and not (server.data_dir / "run").exists()
    assert (server.data_dir / "api-key").stat().st_mode & 0o077 == 0

    client = server.start()
    assert client.tree("kept").root.id == parent.parent
    assert client.node(parent.id).expand([{"run": bump(1), "key": "once"}]) == [child]
    assert seen_from(client.node(child.id)) == after(1)
    assert client.sandbox(box.id).run(LOOK).stdout == after(1, 2)


def test_sigterm_lets_a_request_under_way_finish_and_leaves_only_private_files(server):
    client = server.start()
    parent = started(client.tree().root)
    [box] = parent.branch()
    box.run("mkfifo /begun")
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(box.run, f"echo > /begun; sleep 2; {bump(1)}")
        box.run("read line < /begun")
        server.process.terminate()
        assert running.result().stdout == after(1)
    assert server.process.wait() == 0
    server.stop()
    assert [path for path in (server.data_dir, *server.data_dir.iterdir()) if path.stat().st_mode & 0o077] == []
    assert server.start().sandbox(box.id).run(LOOK).stdout == after(1)


def test_a_kill_during_a_fan_out_loses_nothing_acknowledged_and_leaves_nothing(client, server):
    bystander = started(client.tree().root)
    tree = server.start().tree()
    parent = started(tree.root)
    [box] = parent.branch()
    box.run(bump(50))
    results = tree.batch([(parent, bump(step)) for step in range(6)] + [(parent, "sleep 999")])
    acknowledged = dict([next(results), next(results)])
    processes = server.processes()
    server.kill()
    wait_for_exit([*processes, *server.processes()])
    assert len(processes) > 2 and server.processes() == {}

    again = server.start()
    assert [seen_from(again.node(node.id)) for node in acknowledged.values()] == [after(step) for step in acknowledged]
    box = again.sandbox(box.id)
    assert (box.recovered, box.node, box.run(LOOK).stdout) == (True, parent.id, after())
    assert again.check().problems == []
    assert seen_from(bystander) == after()


def test_a_second_server_is_refused_and_upkeep_works_with_or_without_the_first(server):
    [child] = server.start().tree().root.expand(["true"])
    second = cli("serve", "--data-dir", server.data_dir, "--port", 0)
    assert second.returncode == 1 and "another server is using" in second.stderr
    taken = cli("serve", "--data-dir", server.data_dir / "other", "--port", server.client.url.rsplit(":")[-1])
    assert taken.returncode == 1 and "choose another --host or --port" in taken.stderr
    assert json.loads(cli("check", "--data-dir", server.data_dir).stdout)["nodes"] == 2
    server.stop()

    victim = max(server.blobs().values(), key=lambda path: path.stat().st_mtime_ns)
    (server.data_dir / "store" / "blobs" / ("0" * 64)).write_bytes(b"left over")
    (config := server.data_dir / "settings.toml").write_text('data_dir = "."')
    assert json.loads(cli("gc", env={"TREESEARCH_CONFIG": str(config), "TREESEARCH_URL": ""}).stdout) == {
        "bytes_freed": 9
    }
    victim.unlink()
    checked = cli("check", "--data-dir", server.data_dir)
    assert checked.returncode == 1 and victim.name in checked.stdout and child.id in checked.stdout


def test_a_newer_format_is_refused_untouched(tmp_path):
    with closing(sqlite3.connect(tmp_path / "lineage.db")) as database:
        database.execute("pragma user_version = 999")
    before = (tmp_path / "lineage.db").read_bytes()
    with pytest.raises(treesearch.Incompatible, match="format 999"), treesearch.local(tmp_path):
        pass
    assert (tmp_path / "lineage.db").read_bytes() == before
