"""A silent repository, a slow upload or a failing loop harms only what depends on it, and `/health` tells."""

import asyncio
import pickle
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pytest

from api.app import create_app
from api.middleware.keys import Keys
from storage.errors import Unavailable
from storage.repository import Folder, watch
from storage.repository.claims import Claims
from tests.repository.small import disk, grow, plant
from tests.repository.test_lineage import saved
from tests.s3 import altered
from tests.servers import Server
from treesearch.errors import Busy, Unreachable
from treesearch.lineage.replication import ReplicationState
from treesearch.lineage.sandboxes import SandboxTable
from treesearch.models.requests import OpenTree, PruneNode
from treesearch.replication import replicator, repository_client
from treesearch.sandboxes import lifecycle
from treesearch.service import Service
from treesearch.settings import Settings
from treesearch.worker import gc

pytestmark = pytest.mark.slow


@pytest.fixture
def impatient(monkeypatch):
    for module in (watch, repository_client):
        monkeypatch.setattr(module, "PROBE_SECONDS", 0.05)
    monkeypatch.setattr(watch, "_GIVE_UP_SECONDS", 1.5)
    monkeypatch.setattr(repository_client, "_OPTIONAL_SECONDS", 0.75)
    monkeypatch.setattr(repository_client, "_NEEDED_SECONDS", 1)
    monkeypatch.setattr(replicator, "_RETRY_SECONDS", 0.2)


@contextmanager
def hanging(owner, names, when=lambda *arguments: True):
    """Those methods do not return before the block ends. It is given an event that the first such call sets."""
    reached, over, on_the_loop = threading.Event(), threading.Event(), []

    def held(real):
        def method(self, *arguments):
            if when(*arguments):
                reached.set()
                if threading.current_thread() is threading.main_thread():
                    on_the_loop.append(real.__name__)
                else:
                    over.wait()
            return real(self, *arguments)

        return method

    with pytest.MonkeyPatch.context() as patch:
        for name in names.split():
            patch.setattr(owner, name, held(getattr(owner, name)))
        try:
            yield reached
        finally:
            over.set()
    assert not on_the_loop, "a call on the event loop cannot be held, since that would hold the test too"


def silence():
    return hanging(Folder, "put create read stat entries delete")


async def until(condition):
    while not condition():
        await asyncio.sleep(0.02)


async def health_becomes(service, *problems):
    await until(lambda: {kind for kind, problem in service.problems().items() if problem} == set(problems))


async def test_nothing_local_waits_for_a_silent_repository(new_service, impatient, monkeypatch):
    one, two = await new_service("one", shared=True), await new_service("two", shared=True)
    tree, stored = await plant(one), await plant(two, "stored")
    await saved(one, tree.root), await saved(two, stored.root)
    # With one thread, a stuck call would stop all commits. Later tests share the loop, and get its pool back.
    monkeypatch.setattr(asyncio.get_running_loop(), "_default_executor", ThreadPoolExecutor(1))

    with silence():
        opened = await asyncio.gather(*(one.trees.open("default", OpenTree(name="work")) for _ in range(100)))
        assert {each.id for each in opened} == {tree.id}
        assert (await one.trees.all("default")).ids == [tree.id]
        assert not (await one.trees.all("default", tree.id)).ids, "the SDK then asks for it by its id"
        nameless = await plant(one, None)
        child = await grow(one, tree.root)
        assert (await one.pruner.prune_node(child, PruneNode())).nodes == 1
        await one.collector.delete_tree(nameless.id)
        needy = one.trees.open("default", OpenTree(name="stored")), one.collector.collect(), one.collector.check()
        for error in await asyncio.gather(*needy, one.replicator.wait(child, 1), return_exceptions=True):
            assert isinstance(error, Unreachable) and "does not answer" in str(error)
        await health_becomes(one, "repository", "uploads")

    await health_becomes(one)
    await saved(one, child)
    assert (await one.trees.open("default", OpenTree(name="stored"))).id == stored.id
    later = await saved(two, await grow(two, stored.root))
    await one.trees.open("default", OpenTree(name="stored"))
    assert disk(one, later) == disk(two, later)


async def test_a_prune_that_needs_stored_maps_lets_go_of_the_deletion_lock(new_service, impatient):
    one, two = await new_service("one", shared=True), await new_service("two", shared=True)
    parent = await grow(one, (await plant(one)).root)
    child = await saved(one, await grow(one, parent, 8, 16))
    await two.trees.open("default", OpenTree(name="work"))
    with silence():
        assert (await two.pruner.prune_node(parent, PruneNode(subtree=False))).nodes == 1
    await health_becomes(two)
    assert disk(two, child) == disk(one, child)


async def test_a_slow_call_is_waited_for_while_the_repository_answers(new_service, impatient):
    one, two = await new_service("one", shared=True), await new_service("two", shared=True)
    root = await saved(one, (await plant(one)).root)
    await two.trees.open("default", OpenTree(name="work"))
    child = await saved(one, await grow(one, root))
    watched = two.replicator._repository._watched
    with hanging(Folder, "read", lambda key, *_: key.startswith("logs/")):
        opening, sent = asyncio.create_task(two.trees.open("default", OpenTree(name="work"))), watched._sent
        await until(lambda: watched._sent > sent + 35)  # More than any caller would let go unanswered.
    await opening
    assert disk(two, child) == disk(one, child)


def test_the_disk_server_gives_no_read_up(tmp_path):
    assert pickle.loads(pickle.dumps(watch.watched(Folder(tmp_path)))) == Folder(tmp_path)


@pytest.mark.parametrize("stage", ["claims/", "blobs/", "logs/"])
async def test_a_slow_upload_holds_up_only_its_own_tree(new_service, stage):
    service = await new_service("one", shared=True)
    slow, other = [await saved(service, (await plant(service, name)).root) for name in ("slow", "other")]
    await service.replicator.collect()  # So no renewal of the claims is due.
    first = iter([True])
    with hanging(Folder, "put create", lambda key, _: key.startswith(stage) and next(first, False)) as reached:
        waiting = await grow(service, slow)
        await until(reached.is_set)
        service.replicator._renew_at = 0
        await until(service.replicator._collecting.locked)
        await saved(service, await grow(service, other))
        await service.trees.open("default", OpenTree(name="other"))
        with pytest.raises(Busy, match="still uploading"):
            await service.replicator.wait(waiting, 0.01)
    await saved(service, waiting)


async def test_a_tree_that_cannot_be_uploaded_holds_up_no_other_even_at_a_stop(tmp_path, monkeypatch):
    def refusing(self, key, content, create=Folder.create):
        if bad.id in key:
            raise Unavailable("not that one")
        return create(self, key, content)

    async with Service.open(Settings(data_dir=tmp_path / "one", repository=str(tmp_path / "shared")), False) as service:
        bad, good = await plant(service, "bad"), await plant(service, "good")
        monkeypatch.setattr(Folder, "create", refusing)
        async with service.replicator.running():
            await health_becomes(service, "uploads")
            last = await grow(service, good.root)
        assert service.lineage.nodes.get(last).uploaded and not service.lineage.nodes.get(bad.root).uploaded


async def test_a_tree_that_is_deleted_while_it_is_read_for_upload_is_no_failure(new_service, caplog, monkeypatch):
    monkeypatch.setattr(ReplicationState, "has_many_changes", lambda *_: True)  # Only those are read in a thread.
    service = await new_service("one", shared=True)
    root = await saved(service, (tree := await plant(service)).root)
    with hanging(ReplicationState, "read") as reached:
        await grow(service, root)
        await until(reached.is_set)
        await service.collector.delete_tree(tree.id)
    await until(lambda: not service.lineage.replication.find(tree.id))
    assert "not uploaded" not in caplog.text and not service.replicator._repository.history(tree.id)


async def test_deletions_go_on_during_a_check_which_reports_only_real_damage(new_service):
    service = await new_service("one")
    root, other = (await plant(service)).root, await plant(service, "other")
    pruned, damaged, _ = await grow(service, root), await grow(service, root), await grow(service, other.root)
    await grow(service, pruned, 8, 16)
    service.context.worker.blobs.store.path(service.lineage.nodes.manifest(damaged).state).unlink()
    with hanging(gc, "needed") as reached:
        checking = asyncio.create_task(service.collector.check())
        await until(reached.is_set)
        assert (await service.pruner.prune_node(pruned, PruneNode(subtree=False))).bytes_freed
        assert (await service.collector.delete_tree(other.id)).bytes_freed
    assert [problem.nodes for problem in (await checking).problems] == [[damaged]]


def test_a_renewal_keeps_the_claims_that_were_made_while_it_listed(tmp_path):
    claims = Claims(Folder(tmp_path), "server")
    claims.add({"pruned", "kept"})
    before = claims.next_key()
    claims.add({"new"})
    claims.replace({"kept"}, before)
    assert claims._claimed(0) == {"kept", "new"}


def broken(*_):
    raise sqlite3.DatabaseError("database disk image is malformed")


@pytest.mark.parametrize("method", ["behind", "advance"])
async def test_uploads_outlast_an_error_of_the_database(new_service, impatient, method):
    service = await new_service("one", shared=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ReplicationState, method, broken)
        root = (await plant(service)).root
        await health_becomes(service, "uploads")
    await until(lambda: service.lineage.nodes.get(root).uploaded)
    await health_becomes(service)


async def test_expiry_outlasts_an_error_of_the_database_and_a_bad_sandbox(new_service, monkeypatch):
    service, due, expired = await new_service("one"), ["bad", "good"], []

    async def expire(self, id):
        if id == "bad" and not expired.count("good") > 1:
            broken()
        expired.append(id)

    monkeypatch.setattr(lifecycle, "_RETRY_SECONDS", 0.2)
    monkeypatch.setattr(lifecycle.LifecycleController, "_expire", expire)
    monkeypatch.setattr(type(service.context.background).supervise, "__defaults__", (0.2,))
    monkeypatch.setattr(SandboxTable, "expired", broken)
    await service.sandboxes.start()
    await health_becomes(service, "background")
    monkeypatch.setattr(SandboxTable, "expired", lambda _: due)
    await until(lambda: "bad" in expired)
    await health_becomes(service)


async def test_health_tells_of_a_full_disk_until_there_is_room(new_service, monkeypatch):
    service = await new_service("one", min_disk_mib=1 << 40)
    transport = httpx.ASGITransport(create_app(service, Keys(service.projects, "key")))
    async with httpx.AsyncClient(transport=transport, base_url="http://server") as client:
        reply = await client.get("/health")
        assert (reply.status_code, reply.json().keys(), reply.json()["status"]) == (200, {"status", "disk"}, "degraded")
        monkeypatch.setattr(service.context, "settings", service.settings.model_copy(update={"min_disk_mib": 0}))
        assert (await client.get("/health")).json() == {"status": "ok"}


@pytest.mark.waits
def test_a_server_works_stops_and_starts_while_s3_is_silent(s3, tmp_path):
    back = threading.Event()

    def health_is(status):
        while (reply := httpx.get(f"{client.url}/health", timeout=60).json())["status"] != status:
            threading.Event().wait(0.1)
        return reply

    with altered(s3.port) as proxy, Server(tmp_path / "data") as server:
        settings = s3.settings() | {"s3_endpoint": proxy.endpoint}
        client = server.start(**settings)
        tree = client.tree("work")
        tree.root.wait_uploaded()
        proxy.alter, proxy.asked[:] = lambda request: back.wait() and None, []
        try:
            assert client.tree("work").id == client.get_tree(tree.id).id == tree.id
            with pytest.raises(Unreachable, match="does not answer"):
                client.tree("perhaps stored")
            [child] = tree.root.expand(["true"])
            assert "repository" in health_is("degraded")
            metrics = httpx.get(f"{client.url}/metrics", headers={"X-API-Key": client.api_key}, timeout=60).text
            assert 'treesearch_degraded{problem="repository"} 1.0' in metrics
            assert server.stop() == 0
            client = server.start(**settings)
            assert [each.name for each in client.trees()] == ["work"]
        finally:
            back.set()
        assert client.node(child.id).wait_uploaded().uploaded
        assert health_is("ok") == {"status": "ok"}
