"""What any release stored, this one opens. What a later one stored, it refuses by name and leaves alone."""

import io
import json
import re
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import pytest

import treesearch
from storage import archive
from storage.repository import layout
from tests.formats.observing import project_as_seen, server_as_seen, snapshots_as_read, tree_as_seen
from tests.repository.test_archives import edited, last, members, pack
from tests.servers import cli
from treesearch.lineage import Lineage, database
from treesearch.models.requests import PruneNode
from treesearch.service import Service
from treesearch.settings import Settings

SAMPLES = sorted(path.parent for path in Path(__file__).parent.glob("*/stored.tar.xz"))


@pytest.fixture(params=SAMPLES, ids=lambda folder: f"format-{folder.name}")
def expected(request, tmp_path):
    """What the sample said when it was made. Its `data`, `repository` and `search.tar.zst` are put in `tmp_path`."""
    with tarfile.open(request.param / "stored.tar.xz") as tar:
        tar.extractall(tmp_path, filter="data")
    return json.loads((request.param / "expected.json").read_text())


def as_far_as(expected, found):
    """`found`, without the fields that releases have added since."""
    if isinstance(expected, dict) and isinstance(found, dict):
        return {name: as_far_as(expected[name], found[name]) for name in found if name in expected}
    if isinstance(expected, list) and isinstance(found, list) and len(expected) == len(found):
        return [*map(as_far_as, expected, found)]
    return found


def query(path, sql):
    with closing(sqlite3.connect(path)) as db, db:
        return db.execute(sql).fetchall()


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_present_format_has_a_sample_with_rows_in_every_table(tmp_path):
    sample = Path(__file__).with_name(str(database.FORMAT))
    assert sample in SAMPLES, "run `python -m tests.formats.make`"
    with tarfile.open(sample / "stored.tar.xz") as tar:
        tar.extractall(tmp_path, filter="data")
    tables = query(path := tmp_path / "data/lineage.db", "select name from sqlite_schema where type = 'table'")
    assert [name for (name,) in tables if not query(path, f"select 1 from {name}")] == [], "fill these in make.py"


def test_an_opened_database_has_the_schema_of_a_new_one(expected, tmp_path):
    def schema(path):
        Lineage(path).db.close()
        tables = [name for (name,) in query(path, "select name from sqlite_schema where type = 'table'")]
        columns = {(table, *column[1:]) for table in tables for column in query(path, f"pragma table_info({table})")}
        rest = query(path, "select sql from sqlite_schema where type != 'table' and sql is not null")
        return columns | {" ".join(re.sub("--.*", "", sql).split()) for (sql,) in rest}

    advice = "the schema has changed: raise FORMAT, add a migration, and run `python -m tests.formats.make`"
    assert schema(tmp_path / "data/lineage.db") == schema(tmp_path / "new.db"), advice


async def test_a_data_directory_is_listed_exported_checked_read_and_pruned(expected, tmp_path):
    data, repository = tmp_path / "data", str(tmp_path / "repository")
    assert await snapshots_as_read(data, repository) == expected["snapshots"]
    checked = cli("check", "--data-dir", data, env={"TREESEARCH_REPOSITORY": repository})
    assert (checked.returncode, json.loads(checked.stdout)["nodes"]) == (0, len(expected["snapshots"]))

    with treesearch.local(data, repository=repository) as client:
        assert as_far_as(expected["server"], server_as_seen(client)) == expected["server"]
        for key, then in expected.get("projects", {}).items():
            assert as_far_as(then, project_as_seen(client, key)) == then
        tree = client.get_tree("search")
        nodes = list(tree.nodes())
        assert all(row["uploaded"] for row in tree.export_rows())
        for format in ("graphml", "dot", "html"):
            tree.export(format, page := io.BytesIO())
            assert all(node.id.encode() in page.getvalue() for node in nodes)
        best = tree.node(tree.best)
        assert best.backup(1.0, key="once").visits == 1

        assert tree.prune(keep_best=1).bytes_freed > 0
        assert client.node(best.parent).prune(subtree=False).nodes == 1
        pruned = {node.id for node in tree.nodes() if node.state == "pruned"}
        client.gc()
        assert client.check().problems == []
    survivors = {node: hashes for node, hashes in expected["snapshots"].items() if node not in pruned}
    assert best.id in survivors and await snapshots_as_read(data, repository) == survivors


@pytest.mark.parametrize("source", ["repository", "archive"])
async def test_an_empty_server_takes_the_tree_from(expected, tmp_path, source):
    repository = str(tmp_path / "repository") if source == "repository" else None
    with treesearch.local(tmp_path / "empty", repository=repository) as client:
        tree = client.get_tree("search") if repository else client.load_tree(tmp_path / "search.tar.zst")
        then = expected["server"]["trees"]["search"]
        assert as_far_as(then, tree_as_seen(tree)) == then
        assert client.check().problems == []
    ready = {node["id"]: expected["snapshots"][node["id"]] for node in then["nodes"] if node["state"] == "ready"}
    assert await snapshots_as_read(tmp_path / "empty", repository) == ready


def test_a_newer_database_is_refused(expected, tmp_path):
    query(tmp_path / "data/lineage.db", f"pragma user_version = {database.FORMAT + 1}")
    before = files(tmp_path)
    refusal = rf"format {database.FORMAT + 1}.*upgrade treesearch"
    with pytest.raises(treesearch.Incompatible, match=refusal), treesearch.local(tmp_path / "data"):
        pass
    assert files(tmp_path) == before


def test_a_newer_repository_is_refused(expected, tmp_path):
    marker = (repository := tmp_path / "repository") / "treesearch.json"
    marker.write_text(json.dumps(json.loads(marker.read_text()) | {"format": layout.FORMAT + 1}))
    before, refusal = files(repository), rf"format {layout.FORMAT + 1}.*upgrade treesearch"
    with (
        pytest.raises(treesearch.TreesearchError, match=refusal),
        treesearch.local(tmp_path / "data", repository=repository),
    ):
        pass
    assert files(repository) == before


@pytest.mark.parametrize(
    "change, error, cause",
    [
        ("'$.format', 99", treesearch.Incompatible, "format 99.*upgrade"),
        ("'$.boot', 0", treesearch.Damaged, "malformed"),
    ],
)
async def test_a_manifest_that_cannot_be_read_stops_whatever_would_delete(expected, tmp_path, change, error, cause):
    query(tmp_path / "data/lineage.db", f"update node_payloads set manifest = json_set(manifest, {change})")
    async with Service.open(Settings(data_dir=tmp_path / "data"), with_vms=False) as service:
        before, collector = await service.context.worker.blobs.digests(), service.collector
        root = service.lineage.trees.get(service.lineage.trees.named("default", "search")).root
        for work in (collector.check, collector.collect, lambda: service.pruner.prune_node(root, PruneNode())):
            with pytest.raises(error, match=cause):
                await work()
        assert await service.context.worker.blobs.digests() == before


async def test_a_newer_archive_or_a_newer_manifest_in_one_is_refused(expected, tmp_path):
    saved, newer = tmp_path / "search.tar.zst", archive.FORMAT + 1
    renamed = {f"treesearch-{newer}/{name.partition('/')[2]}": data for name, data in members(saved).items()}
    pack(tmp_path / "newer", renamed)
    edited(saved, lambda _, snapshots, __: last(snapshots)[0].update(format=99))
    async with Service.open(Settings(data_dir=tmp_path / "empty"), with_vms=False) as service:
        for path, cause in ((tmp_path / "newer", f"archive has format {newer}"), (saved, "snapshot.* has format 99")):
            with pytest.raises(treesearch.Incompatible, match=f"{cause}.*upgrade treesearch"):
                await service.archives.import_tree("default", path, None)
        assert not (await service.trees.all("default") or await service.context.worker.blobs.digests())
