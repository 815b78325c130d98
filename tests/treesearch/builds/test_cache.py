"""Templates that are made on first use: once, and within a bound."""

import os
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

import treesearch
from tests.treesearch.builds.registries import Image, digest, member, tar
from tests.treesearch.builds.test_builds import output


def cached_names(client):
    return {template.name for template in client.templates() if template.cached}


def test_callers_at_once_share_one_build(client, tmp_path):
    (tmp_path / "Dockerfile").write_text("FROM base\nRUN echo ran for everyone")
    log = []

    def build(_):
        with treesearch.Client(client.url, client.api_key) as own:
            return own.build(tmp_path, "at-once", cached=True, on_log=log.append)

    with ThreadPoolExecutor(4) as pool:
        made = list(pool.map(build, range(4)))
    assert made == [made[0]] * 4 and made[0].cached
    assert log.count("ran for everyone") == log.count("Saving at-once") == 1


@pytest.mark.slow
def test_callers_at_once_share_a_failure_and_a_later_one_tries_again(client, tmp_path):
    (tmp_path / "Dockerfile").write_text("FROM base\nRUN echo tried; sleep 3; false")
    log = []

    def build(_=None):
        with pytest.raises(treesearch.BuildFailed, match="status 1\n  tried"):
            client.build(tmp_path, "fails-at-once", cached=True, on_log=log.append)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(build, range(3)))
    assert log.count("tried") == 1
    build()
    assert log.count("tried") == 2


@pytest.mark.slow
def test_builds_on_one_image_pull_it_once_whatever_their_disks(client, registry, proxy, busybox):
    address, asked = proxy.address, proxy.asked
    registry.push("shared", image := Image(busybox, tar(member("data", data := os.urandom(1000))), compression=""))

    def pull(disk_mib):
        return client.pull(f"{address}/shared", f"shared-{disk_mib}", cached=True, disk_mib=disk_mib)

    with ThreadPoolExecutor(2) as pool:
        assert [each.disk_mib for each in pool.map(pull, [8192, 65536])] == [8192, 65536]
    assert len(asked) == len(set(asked)) and f"/v2/shared/blobs/{digest(image.layers[1])}" in asked
    root = client.tree(template="shared-65536").root
    assert root.read("/data") == data
    assert int(output(root, "df -Pm / | awk 'NR == 2 {print $2}'")) > 60_000
    client.prune_build_cache()
    assert pull(8192).name == "shared-8192" and len(asked) > len(set(asked))


@pytest.mark.slow
def test_the_least_recently_used_go_and_their_trees_stay(server, tmp_path):
    client = server.start(max_cached_templates=2)
    (context := tmp_path / "context").mkdir()

    def build(name, **options):
        (context / "Dockerfile").write_text(f"FROM base\nRUN echo {name} > /name; head -c 8M /dev/urandom > /big")
        return client.build(context, name, **{"cached": True} | options).name

    def steps():
        file = server.data_dir / "lineage.db"
        with closing(sqlite3.connect(f"file:{file}?mode=ro", uri=True)) as db:
            sql = "select count(*) from nodes join trees on trees.id = tree where trees.name glob '.build/*'"
            return db.execute(sql).fetchone()[0]

    build("mine", cached=False)
    for name in "abc":
        build(name)
    assert cached_names(client) == set("abc"), "each is kept until its caller has made a tree"
    client.tree(template="c").delete()
    [node] = client.tree("kept", "b").root.expand(["echo changed > /name; md5sum /big"])
    node.as_template("saved")
    client.tree(template="a").delete()
    client.tree(template=build("d")).delete()
    assert cached_names(client) == set("ad")
    client.delete_template("saved")

    for name in "ef":
        client.tree(template=build(name)).delete()
    stored, count = server.stored_bytes(), steps()
    for name in "gh":
        client.tree(template=build(name)).delete()
    assert steps() == count and server.stored_bytes() - stored < 8 << 20
    assert {each.name for each in client.templates()} == {"base", "mine", "g", "h"}

    server.stop()
    client = server.start(max_cached_templates=2)
    client.gc()
    assert client.tree("kept", "b").id == node.tree
    node = client.node(node.id)
    assert output(node, "echo 3 > /proc/sys/vm/drop_caches; md5sum /big") == node.observation.stdout
    assert node.grade('test "$(cat /name)" = b', mode="clean", paths=["/tmp"]).reward == 1
    log = []
    build("mine", cached=False, on_log=log.append)
    assert "mine is up to date" in log
    assert client.check().problems == []


@pytest.mark.slow
def test_a_cached_template_that_is_replaced_gives_its_storage_back(server, tmp_path):
    client, stored = server.start(max_cached_templates=2), []
    (context := tmp_path / "context").mkdir()
    (context / "Dockerfile").write_text("FROM base")
    for version in "abc":
        filling = {"start": "head -c 16M /dev/urandom > /dev/shm/big; touch /done", "ready": "test -e /done"}
        client.build(context, "same", cached=True, env={"VERSION": version}, **filling)
        stored.append(server.stored_bytes())
    assert stored[-1] - stored[0] < 16 << 20
