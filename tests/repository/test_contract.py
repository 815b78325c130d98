"""One suite for every kind of repository."""

import io
import os
import pickle
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from storage.errors import Misconfigured, Unavailable
from storage.repository import S3, Folder, layout, locate
from storage.repository import claims as claims_module
from storage.repository import s3 as s3_module
from storage.repository.claims import Claims
from storage.repository.logs import Logs


@pytest.fixture(params=["folder", "s3"])
def repository(request, tmp_path):
    if request.param == "folder":
        return locate(str(tmp_path / "repository"))
    return locate(f"s3://trees/{uuid.uuid4().hex}/", request.getfixturevalue("s3").endpoint, path_style=True)


def put(repository, *keys):
    for key in keys:
        repository.put(key, io.BytesIO(b"data"))


def keys(repository, folder):
    return [entry.key for entry in repository.entries(folder)]


@pytest.mark.slow
@pytest.mark.parametrize("size", [5000, 2 << 20])
def test_a_write_that_is_cut_short_leaves_no_object(s3, line, size):
    cut, direct = (S3("trees", str(size), endpoint, path_style=True) for endpoint in (line.endpoint, s3.endpoint))
    for write in (cut.create, lambda key, data: cut.put(key, io.BytesIO(data))):
        line.allowance = 1500  # Enough for the headers.
        with pytest.raises(Unavailable):
            write("a/b", os.urandom(size))
    assert keys(direct, "a") == []


def test_objects_are_stored_read_by_range_replaced_and_deleted(repository):
    data = os.urandom(9 << 20)  # Enough for S3 to take it in parts.
    repository.put("a/b", io.BytesIO(data))
    assert pickle.loads(pickle.dumps(repository)).read("a/b") == data
    assert repository.read("a/b", 5, 10) == data[5:15]
    assert repository.read("a/b", len(data) - 2, 10) == data[-2:]
    assert repository.read("a/b", len(data), 10) == repository.read("a/b", 3, 0) == b""
    assert repository.stat("a/b").size == len(data)
    repository.put("a/b", io.BytesIO(b""))
    assert repository.read("a/b") == b""
    repository.delete(["a/b", "a/never"])
    assert repository.stat("a/b") is None
    with pytest.raises(FileNotFoundError):
        repository.read("a/b")


def test_listing_is_whole_and_in_order_across_pages(repository, monkeypatch):
    monkeypatch.setattr(s3_module, "_PAGE", 3)
    wanted = [f"a/{folder}/{name}" for folder in "xy" for name in range(4)]
    put(repository, *reversed(wanted), "ab/other")
    assert (keys(repository, "a"), keys(repository, "none")) == (wanted, [])
    repository.delete(wanted)
    assert (keys(repository, "a"), keys(repository, "ab")) == ([], ["ab/other"])


def test_one_of_many_creators_wins(repository):
    with ThreadPoolExecutor(8) as pool:
        won = list(pool.map(lambda number: repository.create("a/key", bytes([number])), range(8)))
    assert (sum(won), repository.read("a/key")) == (1, bytes([won.index(True)]))


def test_another_repository_or_a_newer_one_is_refused(repository):
    with pytest.raises(Misconfigured, match="not the repository"):
        layout.identify(repository, "known")
    found = layout.identify(repository, None)
    assert layout.identify(repository, found) == found
    with pytest.raises(Misconfigured, match="not the repository"):
        layout.identify(repository, "known")
    repository.put("treesearch.json", io.BytesIO(b'{"format": 99}'))
    with pytest.raises(Misconfigured, match="upgrade"):
        layout.identify(repository, found)


def test_a_log_takes_no_number_twice_even_after_a_trim(repository):
    logs = Logs(repository)
    assert [logs.append("log", number, bytes([number])) for number in (0, 1, 1, 3, 2)] == [1, 1, 0, 0, 1]
    logs.trim("log", 2)
    assert not logs.append("log", 1, b"stale")
    assert logs.read("log") == {2: b"\2"}


def test_collection_spares_what_is_claimed_or_in_a_tree(repository, monkeypatch):
    put(repository, "blobs/claimed", "blobs/listed", "blobs/dropped", "parts/dead/x")
    other, collector = Claims(repository, "other"), Claims(repository, "collector")
    other.add({"dropped"})
    Claims(repository, "other").replace({"claimed"})
    assert collector.collect(lambda: {"listed"}) == 8
    assert keys(repository, "blobs") + keys(repository, "parts") == ["blobs/claimed", "blobs/listed"]
    monkeypatch.setattr(claims_module, "LAPSE_SECONDS", 0)
    assert collector.collect(lambda: {"listed"}) == 4


def test_a_claim_that_races_a_collection_either_holds_or_is_refused(repository):
    put(repository, "blobs/early", "blobs/late")
    other = Claims(repository, "other")

    def before_the_sweep():
        other.add({"early"})

    def during_the_sweep():
        with pytest.raises(Unavailable, match="needed again"):
            other.add({"late"})
        other.add({"unrelated"})

    moments = [before_the_sweep, during_the_sweep]
    Claims(repository, "collector").collect(lambda: moments.pop(0)() or set())
    assert (moments, keys(repository, "blobs")) == ([], ["blobs/early"])
    other.add({"late"})


def test_nothing_is_collected_while_a_tree_is_being_opened(repository):
    put(repository, "blobs/wanted")
    collector = Claims(repository, "collector")
    with Claims(repository, "other").reading() as digests:
        with pytest.raises(Unavailable, match="opening a tree"):
            collector.collect(set)
        digests.add("wanted")
    assert collector.collect(set) == 0


def test_a_body_that_breaks_off_is_fetched_again(s3, line):
    repository, data = S3("trees", uuid.uuid4().hex, line.endpoint, path_style=True), os.urandom(1 << 20)
    repository.put("key", io.BytesIO(data))
    line.allowance, line.once = 300_000, True
    assert repository.read("key") == data
    assert line.cut.is_set()


def test_wrong_settings_name_their_cause(s3, tmp_path, monkeypatch):
    with pytest.raises(Misconfigured, match="s3://BUCKET/PREFIX"):
        locate("gs://bucket")
    with pytest.raises(Misconfigured, match="no bucket 'absent'"):
        S3("absent", "", s3.endpoint, path_style=True).read("key")
    (tmp_path / "file").touch()
    with pytest.raises(Unavailable, match="cannot be used"):
        Folder(tmp_path / "file").create("key", b"")
    if s3.checks_credentials:
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
        with pytest.raises(Misconfigured, match="check the credentials"):
            S3("trees", "", s3.endpoint, "a-region-of-its-own", True).read("ready")
