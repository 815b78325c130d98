"""The choice of a host, among many stubs. Ray is not started."""

import asyncio
import signal
import threading
import time
from collections import Counter
from dataclasses import replace
from importlib.metadata import version
from types import SimpleNamespace

import pytest
import ray

from storage.concurrency import BackgroundTasks, alongside
from storage.maps import Volume
from tests.servers import cli
from treesearch import Busy, HostLost, Incompatible, NoSpace, Unreachable
from treesearch.cluster import vms
from treesearch.cluster.actor import ActorConfig, HostInfo
from treesearch.cluster.attachment import Attachment
from treesearch.cluster.handle import WorkerHandle
from treesearch.cluster.membership import Member, Membership
from treesearch.cluster.scheduler import Scheduler
from treesearch.models.actions import Run
from treesearch.settings import Settings
from vmm.compatibility import Compatibility
from vmm.machine import MachineConfig
from vmm.manifest import Manifest

QEMU = Compatibility("qemu", "7.2.0", "tcg", "x86_64", "max", 0)
NODE = Manifest(
    machine_config=MachineConfig(), compatibility=QEMU, state="state", memory=Volume(1), disk=Volume(1), boot="boot"
)


class StubHandle(WorkerHandle):
    async def set_peers(self, peers):
        self.peers = peers


def join(members, name, compatibility=QEMU, others=()):
    host = StubHandle(
        name, 2, Attachment(None, name, name), HostInfo([compatibility, *others], "base", 128, False, [], set())
    )
    members.all[name] = Member(name, name, host)
    members.announce()
    return host


async def name_of(host):
    await asyncio.sleep(0)
    return host.id


@pytest.fixture
def members():
    return Membership(BackgroundTasks())


@pytest.fixture
def scheduler(members):
    return Scheduler(members, wait_seconds=60)


async def test_a_maker_is_filled_first_and_the_rest_spills_evenly(members, scheduler):
    hosts = [join(members, f"host {number}") for number in range(100)]
    scheduler.note(NODE.state, hosts[40])
    assert await asyncio.gather(*(scheduler.run(NODE, name_of) for _ in range(2))) == ["host 40"] * 2
    assert set(Counter(await asyncio.gather(*(scheduler.run(NODE, name_of) for _ in range(200)))).values()) == {2}
    assert all(host.peers[0] == "host 40" for host in hosts if host is not hosts[40])


async def test_only_a_host_that_can_restore_the_snapshot_is_chosen(members, scheduler):
    join(members, "newer", replace(QEMU, version="10.0.0"))
    with pytest.raises(Incompatible, match=r"qemu release 7\.2, and this host has 10\.0"):
        await scheduler.run(NODE, name_of)
    join(members, "fitting").working = 100
    assert await scheduler.run(NODE, name_of) == "fitting"


async def test_a_node_goes_to_any_host_that_holds_its_release_and_on_from_one_that_cannot_fetch_it(members, scheduler):
    newer = replace(QEMU, version="10.0.0")
    join(members, "without", newer)
    join(members, "offline", newer, [QEMU])

    async def restore(host):
        if host.id == "offline":
            raise Incompatible("it could not be downloaded")
        return host.id

    with pytest.raises(Incompatible, match="could not be downloaded"):
        await scheduler.run(NODE, restore)
    join(members, "holding", newer, [QEMU]).working = 100
    assert await scheduler.run(NODE, restore) == "holding"


async def test_gvisor_work_moves_on_from_a_host_that_cannot_run_it(members, scheduler):
    gvisor = Compatibility.of_gvisor("1")
    node = NODE.model_copy(update={"compatibility": gvisor})
    join(members, "locked down", others=[Compatibility.of_gvisor("2")])
    assert scheduler.can_restore(NODE) and not scheduler.can_restore(node)

    async def work(host):
        if host.id.startswith("locked down"):
            raise Incompatible("it has no user namespaces")
        return host.id

    with pytest.raises(Incompatible, match="no user namespaces"):
        await scheduler.run(None, work, runtime="gvisor")
    join(members, "locked down too", others=[gvisor])
    join(members, "able", others=[gvisor]).working = 100
    assert await scheduler.run(None, work, runtime="gvisor") == await scheduler.run(node, work) == "able"
    assert scheduler.can_restore(node)


async def test_work_waits_for_a_host_but_not_for_ever(members, scheduler):
    with pytest.raises(Busy, match="treesearch hosts"):
        await Scheduler(members, wait_seconds=0.01).run(NODE, name_of)
    waiting = asyncio.create_task(scheduler.run(NODE, name_of))
    await asyncio.sleep(0)
    join(members, "late")
    assert await waiting == "late"


async def test_a_host_with_no_room_is_passed_over(members, scheduler):
    async def work(host):
        if host.id != "roomy":
            raise NoSpace(host.id)
        return host.id

    scheduler.note(NODE.state, join(members, "full"))
    with pytest.raises(NoSpace):
        await scheduler.run(NODE, work)
    join(members, "roomy")
    assert await scheduler.run(NODE, work) == "roomy"


async def test_work_that_kills_its_hosts_does_not_get_them_all(members, scheduler):
    async def deadly(host):
        host.gone.set()
        raise HostLost(host.id)

    for number in range(10):
        join(members, str(number))
    with pytest.raises(HostLost):
        await scheduler.run(NODE, deadly)
    assert len(members.ready()) == 7


async def test_an_api_server_that_stood_still_does_not_take_that_for_the_silence_of_the_head(members, monkeypatch):
    looks, over = [], threading.Event()

    def nodes():
        looks.append(None)
        over.wait(0.1 if len(looks) == 1 else None)
        return [{"NodeID": "own", "Alive": True, "Resources": {}}]

    monkeypatch.setattr(ray, "nodes", nodes)
    monkeypatch.setattr(ray, "get_runtime_context", lambda: SimpleNamespace(get_node_id=lambda: "own"))
    asyncio.get_running_loop().call_soon(time.sleep, 2.1)  # Longer than its patience.
    try:
        with pytest.raises(Unreachable, match="Ray's head has not answered for 2 s"):
            await members.follow(ActorConfig("", "", {"host_timeout_seconds": 6}), "server", None)
        assert len(looks) == 2
    finally:
        over.set()


async def test_an_api_server_that_can_no_longer_follow_its_hosts_stops_and_fails(monkeypatch, tmp_path):
    signals = asyncio.Queue()
    monkeypatch.setattr(signal, "raise_signal", signals.put_nowait)
    monkeypatch.setattr(vms, "join", lambda *_: None)
    monkeypatch.setattr(ray, "nodes", lambda: [{"NodeID": "own", "Alive": True}])
    monkeypatch.setattr(ray, "get_runtime_context", lambda: SimpleNamespace(get_node_id=lambda: "own"))
    cluster = vms.ClusterVms(Settings(data_dir=tmp_path), SimpleNamespace(repository="id", server="server"))
    async with alongside(cluster.start()):
        assert await asyncio.wait_for(signals.get(), 60) == signal.SIGTERM
    with pytest.raises(KeyError, match="Resources"):
        await cluster.stop()


async def test_commands_uploads_and_drains_take_no_room_from_hosts_and_a_pair_overfills_none(monkeypatch, tmp_path):
    monkeypatch.setattr(vms, "join", lambda *_: None)
    cluster = vms.ClusterVms(Settings(data_dir=tmp_path), SimpleNamespace(repository="id", server="server"))
    ids, stuck = iter("123"), asyncio.Queue()

    async def hang(*_):
        stuck.put_nowait(None)
        await asyncio.Event().wait()

    async def call(method, *_):
        return next(ids) if method == "vms.open" else await hang() if method == "vms.run" else None

    a, b = (join(cluster._members, name) for name in "ab")
    for host in a, b:
        host.call, host.info = call, replace(host.info, max_vms=1)
    monkeypatch.setattr(cluster.blobs, "adopt", lambda *_: SimpleNamespace(pin="pin", manifest=NODE))
    monkeypatch.setattr(cluster.blobs, "upload_ahead", hang)
    first = await cluster.open(NODE)
    async with alongside(cluster.run(first, Run(run="true"))), alongside(cluster.step(NODE, Run(run="true"))):
        await stuck.get(), await stuck.get()
        assert (a.guests, b.guests, cluster.capacity) == (1, 0, 3)  # The step still has its ticket.
        await cluster.open(NODE, beside=first)
    assert (a.guests, b.guests, cluster.capacity) == (1, 1, 2)
    await cluster.close("2")
    cluster._members.all["a"].draining = True
    assert (cluster.max_vms, cluster.capacity) == (1, 2)


def test_a_host_gets_the_api_servers_settings_under_its_own_and_no_key(monkeypatch, tmp_path):
    config = ActorConfig.of(Settings(api_key="secret", max_vms=5, max_images=3, repository="/shared"), "id")
    for name, value in {"DATA_DIR": tmp_path, "MAX_VMS": 9, "REPOSITORY": "/other"}.items():
        monkeypatch.setenv(f"TREESEARCH_{name}", str(value))
    here = config.here()
    assert (here.data_dir, here.max_vms, here.max_images, here.repository) == (tmp_path / "host", 9, 3, "/shared")
    assert here.api_key is None
    for release in ("0.0.0", version("treesearch")):  # Other code may have the same version.
        with pytest.raises(Incompatible, match="install the same"):
            replace(config, release=release).here()


@pytest.mark.parametrize(
    ("address", "repository", "said"),
    [
        ("127.0.0.1:1", "", "TREESEARCH_REPOSITORY"),
        ("ray://127.0.0.1:1", "r", "HOST:PORT"),
        ("127.0.0.1:1", "r", "head"),
    ],
)
def test_an_api_server_that_cannot_work_says_why_before_it_calls_on_ray(tmp_path, address, repository, said):
    env = {"TREESEARCH_REPOSITORY": repository}
    ran = cli("serve", "--ray", address, "--port", 0, "--data-dir", tmp_path, env=env, cwd=tmp_path)
    assert (ran.returncode, said in ran.stderr, "Traceback" in ran.stderr) == (1, True, False)
