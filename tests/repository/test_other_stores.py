"""Stores that lack part of what AWS has: the real server, behind a proxy that takes that part away."""

import base64
import errno
import hashlib
import io
import os
import re
import uuid

import pytest

from storage.errors import Misconfigured, Unconditional
from storage.repository import S3, Folder, layout, locate
from storage.repository.guard import GuardedRepository
from storage.repository.logs import Logs
from tests.repository.small import disk, grow, plant
from tests.repository.test_contract import keys, put
from tests.repository.test_lineage import saved, seen_by
from tests.s3 import altered, refusal
from treesearch.errors import Unreachable
from treesearch.service import Service
from treesearch.settings import Settings

NAMED = "lacks conditional writes.*TREESEARCH_REPOSITORY_SINGLE_WRITER=true"


def ignores_conditions(request):
    del request.headers["If-None-Match"]


def refuses_conditions(request):
    return refusal(501, "NotImplemented") if request.headers["If-None-Match"] else None


def only_reads(request):
    return None if request.command in ("GET", "HEAD") else refusal(403, "AccessDenied")


@pytest.fixture
def proxy(s3):
    with altered(s3.port) as proxy:
        yield proxy


@pytest.fixture
def store(proxy):
    return S3("trees", uuid.uuid4().hex, proxy.endpoint, path_style=True)


@pytest.fixture
def settings(store):
    return {"repository": str(store), "s3_endpoint": store.endpoint, "s3_path_style": True}


def writes(proxy):
    """But for the probe's."""
    return [path for method, path, _ in proxy.asked if method not in ("GET", "HEAD") and "/probe-" not in path]


def test_the_probe_is_made_once_and_leaves_nothing(store, proxy):
    guarded = GuardedRepository(store, single_writer=False)
    guarded.require_writes()
    guarded.require_writes()
    assert [method for method, *_ in proxy.asked] == ["PUT", "PUT", "GET", "DELETE"]
    assert keys(store, "staging") == []


@pytest.mark.parametrize("fault", [ignores_conditions, refuses_conditions, "no hard links"])
def test_a_log_entry_is_never_overwritten(store, proxy, fault, tmp_path, monkeypatch):
    def link(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    if callable(fault):
        proxy.alter = fault
    else:
        store = Folder(tmp_path)
        monkeypatch.setattr(os, "link", link)
    with pytest.raises(Unconditional, match=NAMED):
        Logs(GuardedRepository(store, single_writer=False)).append("log", 0, b"refused")
    assert keys(store, "logs") == keys(store, "staging") == []
    logs = Logs(GuardedRepository(store, single_writer=True))
    assert [logs.append("log", 0, data) for data in (b"first", b"second")] == [True, False]
    assert logs.read("log") == {0: b"first"}


async def test_a_store_without_conditions_is_read_and_never_written(new_service, settings, proxy, caplog, tmp_path):
    proxy.alter = ignores_conditions
    early = await new_service("early", **settings)
    assert re.search(NAMED, caplog.text)
    with pytest.raises(Unreachable, match=NAMED):
        await early.replicator.wait((await plant(early, "local")).root, 3600)
    assert writes(proxy) == []

    async with Service.open(Settings(data_dir=tmp_path / "w", repository_single_writer=True, **settings), False) as one:
        async with one.replicator.running():
            root = await saved(one, (await plant(one)).root)
        stored = await seen_by(one)
    proxy.asked.clear()
    reader = await new_service("reader", layer_cache_mib=1, **settings)
    assert await seen_by(reader) == stored
    child = await grow(reader, root, 0, 2048)
    blobs, contents = reader.context.worker.blobs.store.unevictable(), disk(reader, child)
    with pytest.raises(Unreachable, match=NAMED):
        await reader.replicator.wait(child, 3600)
    async with reader.replicator._collecting:
        proxy.asked[:] = [each for each in proxy.asked if each[0] != "GET"]
    await reader.replicator._save_all()
    assert "GET" not in [method for method, *_ in proxy.asked], "a tree that cannot be uploaded costs no requests"
    assert (await reader.collector.check()).problems == [] and await reader.collector.collect() == 0
    assert not reader.lineage.nodes.get(child).uploaded and disk(reader, child) == contents
    assert blobs and reader.context.worker.blobs.store.unevictable() == blobs, "none of them may be evicted"
    await reader.collector.delete_tree(await reader.trees.resolve("default", "work"))
    await reader.collector.collect()
    assert writes(proxy) == []


async def test_a_cluster_does_not_start_on_a_store_that_it_may_not_write(new_service, settings, store, proxy):
    layout.identify(store, None)  # As an earlier release left it.
    proxy.alter = ignores_conditions
    with pytest.raises(Unreachable, match=f"a cluster must upload.*{NAMED}"):
        await new_service("front", ray="127.0.0.1:1", **settings)  # With no VMs, Ray is not joined.


@pytest.mark.parametrize("at_start", [only_reads, lambda _: refusal(400, "RequestTimeTooSkewed")])
async def test_a_probe_that_fails_at_the_start_is_made_before_the_first_write(new_service, settings, proxy, at_start):
    layout.identify(locate(settings["repository"], proxy.endpoint, path_style=True), None)
    proxy.alter = at_start
    service = await new_service("one", **settings)
    async with service.replicator._collecting:
        proxy.alter = ignores_conditions
        proxy.asked.clear()
    with pytest.raises(Unreachable, match=NAMED):
        await service.replicator.wait((await plant(service)).root, 3600)
    assert writes(proxy) == []


def test_deleting_many_sends_an_md5_and_other_calls_no_newer_checksum(store, proxy):
    def older(request):
        md5 = base64.b64encode(hashlib.md5(request.body).digest()).decode()
        if request.path.endswith("?delete") and request.headers["Content-MD5"] != md5:
            return refusal(400, "MissingContentMD5")

    proxy.alter = older
    put(store, "a/1", "a/2")
    store.put("a/large", io.BytesIO(bytes(9 << 20)))
    store.read("a/1")
    assert not [name for *_, names in proxy.asked for name in names if "checksum" in name or "trailer" in name]
    proxy.asked.clear()
    store.delete(["a/1", "a/2", "a/large"])
    assert [method for method, *_ in proxy.asked] == ["POST"] and keys(store, "a") == []


@pytest.mark.parametrize("answer", [refusal(400, "InvalidArgument"), refusal(501, "NotImplemented")])
def test_a_store_that_cannot_delete_many_deletes_each(store, proxy, answer):
    def lacking(request):
        if request.path.endswith("/never"):
            return refusal(404, "NoSuchKey")
        return answer if request.command == "POST" else None

    put(store, "a/1", "a/2", "a/kept")
    proxy.alter = lacking
    store.delete(["a/1", "a/never", "a/2"])
    assert keys(store, "a") == ["a/kept"]


def test_a_key_that_fails_among_many_is_tried_alone(store, proxy):
    def partly(request):
        if request.command == "POST":
            codes = {"gone": "NoSuchKey", "busy": "InternalError", "locked": "AccessDenied"}
            failed = [f"<Key>{store.prefix}/a/{name}</Key><Code>{codes[name]}</Code>" for name in sent]
            return 200, f"<DeleteResult>{''.join(f'<Error>{each}</Error>' for each in failed)}</DeleteResult>".encode()
        return refusal(403, "AccessDenied") if request.path.endswith("/locked") else None

    put(store, "a/busy", "a/locked")
    proxy.alter, sent = partly, ["gone", "busy"]
    store.delete(f"a/{name}" for name in sent)
    assert keys(store, "a") == ["a/locked"]
    sent = ["gone", "locked"]
    with pytest.raises(Misconfigured, match="AccessDenied"):
        store.delete(f"a/{name}" for name in sent)
