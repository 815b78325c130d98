"""What treesearch/worker/protocol.py promises, with real guests.

Run plainly, this tests one host. tests/cluster/test_cluster.py runs it again as the API server of a cluster, in a
process of its own because none can join Ray twice, and gives the settings in `CONTRACT_CLUSTER`.
"""

import asyncio
import json
import os
import tarfile
from contextlib import AsyncExitStack
from dataclasses import replace
from unittest import mock

import pytest
import zstandard

from storage.maps import Volume
from storage.repository.blobs import RepositoryBlobs
from tests.servers import RUNTIME
from tests.witness import LOOK, START, after, bump
from treesearch import BudgetSpent, Damaged, GuestDied, Incompatible, InvalidRequest, NotFound
from treesearch.guest.client import GuestClient
from treesearch.models.actions import Run
from treesearch.models.network import Network
from treesearch.models.projects import DEFAULT_PROJECT
from treesearch.models.requests import OpenTree
from treesearch.service import Service
from treesearch.settings import Settings
from treesearch.worker import Allowance, warm_ups
from treesearch.worker.host_store import repository_of
from treesearch.worker.scratch import ScratchWatch
from vmm.machine import MachineConfig

CLUSTER = json.loads(os.environ.get("CONTRACT_CLUSTER", "{}"))
NOWHERE = "0" * 64


@pytest.fixture(scope="module", params=["cluster" if CLUSTER else "local"])
async def service(tmp_path_factory):
    """It is what calls `start` and `stop`."""
    folder = tmp_path_factory.mktemp("contract")
    settings = CLUSTER or {"data_dir": folder / "data", "repository": str(folder / "repository")}
    async with Service.open(Settings(**settings)) as service:
        yield service


@pytest.fixture(scope="module")
def vms(service):
    return service.context.worker.vms


@pytest.fixture(scope="module")
def blobs(service):
    return service.context.worker.blobs


@pytest.fixture(scope="module")
async def parent(service, vms, blobs):
    """A snapshot on the server's default runtime, with the witness running. It stays pinned."""
    base = await vms.base()
    assert base.manifest.disk == service.lineage.templates.get("base").manifest.disk
    tree = await service.trees.open(DEFAULT_PROJECT, OpenTree())
    return (await vms.step(service.lineage.nodes.manifest(tree.root), Run(run=START))).manifest


@pytest.fixture
async def open_guest(vms):
    async with AsyncExitStack() as stack:

        async def open_guest(manifest, **options):
            stack.push_async_callback(vms.close, vm := await vms.open(manifest, **options))
            return GuestClient(vms, vm)

        yield open_guest


async def printed(guest, line):
    return (await guest.run(Run(run=line))).stdout


async def eventually(look):
    """A cluster's hosts release their own pins in the background."""
    async with asyncio.timeout(120):
        while not await look():
            await asyncio.sleep(0.05)


async def test_steps_fork_a_snapshot_and_leave_it_as_it_was(vms, blobs, parent):
    await vms.expect(parent)
    one, two = await asyncio.gather(*(vms.step(parent, Run(run=bump(step))) for step in (1, 2)))
    assert [one.observation.stdout, two.observation.stdout] == [after(1), after(2)]
    assert set(one.blobs) <= await blobs.pinned() & await blobs.digests()
    assert await blobs.needed([one.manifest]) <= await blobs.needed([parent]) | set(one.blobs)
    assert one.size.stored < await blobs.memory_in_use(one.manifest) < one.manifest.memory.size


async def test_what_can_be_restored_is_told_without_a_guest(vms, parent):
    foreign = parent.model_copy(update={"compatibility": replace(parent.compatibility, architecture="s390x")})
    assert (parent.runtime, await vms.can_restore(parent), await vms.can_restore(foreign)) == (RUNTIME, True, False)
    with pytest.raises(Incompatible):
        await vms.open(foreign)


async def test_what_is_kept_ready_changes_only_how_a_step_starts(vms, parent):
    starts = []
    for prepare in (lambda: vms.warm(parent), lambda: vms.forget({parent.state})):
        await vms.warm(parent)
        await prepare()
        made = await vms.step(parent, Run(run=bump(3)))
        assert made.observation.stdout == after(3)
        starts.append(made.timings.start)
    assert starts[0] != starts[1] == "cold"


async def test_a_fork_that_is_to_have_a_network_runs_nothing_before_its_step(vms, parent):
    await vms.forget({parent.state})
    with mock.patch("treesearch.worker.base_template.exercise", side_effect=AssertionError):
        await vms.warm(parent, has_network=True)
    made = await vms.step(parent, Run(run=LOOK))
    assert made.observation.stdout == after() and (CLUSTER or made.timings.start == "warmed")


@pytest.mark.skipif(bool(CLUSTER), reason="each host counts its own forks")
async def test_a_step_takes_the_fork_that_is_being_warmed_and_none_is_warmed_in_vain(vms, parent, monkeypatch):
    monkeypatch.setattr(warm_ups, "_WAIT_SECONDS", 120)
    await vms.forget({parent.state})
    warming = [asyncio.ensure_future(vms.warm(parent, up_to=1)) for _ in range(2)]
    assert (await asyncio.wait(warming, return_when=asyncio.FIRST_COMPLETED))[0] == {warming[1]}
    assert [(await vms.step(parent, Run(run="true"))).timings.start for _ in range(2)] == ["warmed", "cold"]


async def test_idle_images_are_freed_and_one_in_use_is_not(service, vms, parent, open_guest):
    async def image_bytes():
        return (await service.context.worker.status()).image_bytes

    guest, far = await open_guest(parent), parent.model_copy(update={"boot": "another"})
    made = await vms.step(parent, Run(run=bump(2)))
    await vms.forget({made.manifest.state})
    await vms.close(await vms.open(made.manifest))
    before = await image_bytes()
    await vms.free_images(far, everything=True)
    assert 0 < await image_bytes() < before
    assert await printed(guest, bump(1)) == after(1)
    assert (await vms.step(made.manifest, Run(run=LOOK))).observation.stdout == after(2)


async def test_an_open_vm_keeps_its_state_through_pauses_and_captures(vms, parent, open_guest):
    guest = await open_guest(parent)
    await printed(guest, bump(1))
    await vms.reclaim(guest.vm)
    await vms.pause(guest.vm)
    waiting = asyncio.create_task(printed(guest, bump(2)))
    assert not (await asyncio.wait([waiting], timeout=0.3))[0]
    await vms.resume(guest.vm)
    assert await waiting == after(1, 2)
    first = await vms.capture(guest.vm)
    await vms.settle(guest.vm)
    assert await printed(guest, bump(3)) == after(1, 2, 3)
    second = await vms.capture(guest.vm, resume=False)
    assert await printed(await open_guest(first.manifest, beside=guest.vm), LOOK) == after(1, 2)
    assert await printed(await open_guest(second.manifest), LOOK) == after(1, 2, 3)


async def test_a_vm_that_writes_past_its_allowance_stands_still_until_it_has_more(vms, parent, open_guest):
    guest = await open_guest(parent)
    await vms.make_room()
    await vms.allow(guest.vm, Allowance(0, "its share"))
    mib = 100 if RUNTIME == "vm" else 100 + parent.machine_config.memory_mib  # gVisor takes that much for memory.
    for line in (f"yes | dd of=/big bs=1M count={mib} iflag=fullblock oflag=direct; sleep 999", "true"):
        with pytest.raises(BudgetSpent, match="its share"):
            await guest.run(Run(run=line, timeout=900))
        await vms.resume(guest.vm)
    assert await vms.is_sound(guest.vm)
    await vms.allow(guest.vm, None)
    assert await printed(guest, bump(1)) == after(1)


async def test_a_vm_is_counted_until_it_is_closed_and_its_errors_are_typed(service, vms, parent, open_guest):
    vm = (await open_guest(parent)).vm
    hosts = [host for host in await vms.hosts([vm]) if host.state == "ready"]
    assert (sum(host.sandboxes for host in hosts), sum(host.status.max_vms for host in hosts)) == (1, vms.max_vms)
    assert vms.capacity == vms.max_vms and not vms.is_failing
    assert (await service.context.worker.status()).running_vms == 1
    assert (await vms.is_sound(vm), vms.is_leaving(vm), await vms.crowded([vm])) == (True, False, [])
    await vms.check_stalls(vm, 3600)
    with pytest.raises(NotFound):
        await vms.call(vm, "read", path="/nowhere")
    await vms.set_network(vm, None)
    with pytest.raises(InvalidRequest):  # The server has networking off.
        await vms.set_network(vm, Network())

    await vms.close(vm)

    assert not await vms.is_sound(vm) and (await service.context.worker.status()).running_vms == 0
    for use in (vms.capture, vms.pause, lambda vm: vms.run(vm, Run(run="true")), lambda vm: vms.call(vm, "health")):
        with pytest.raises(GuestDied):
            await use(vm)


@pytest.mark.slow
@pytest.mark.vm_only("Reboot")
async def test_a_boot_keeps_files_and_no_process(vms, parent):
    made = (await vms.step(parent, Run(run=f"{bump(4)}; sync"))).manifest
    vm = await vms.boot(made, made.machine_config)
    try:
        assert await printed(GuestClient(vms, vm), "cat /log; ls -l /proc/*/fd/ | grep -c /ask") == ",40\n"
    finally:
        await vms.close(vm)


async def test_a_disk_is_made_filled_grown_exported_and_stacked(vms, blobs, open_guest, tmp_path):
    async def mounted(disk):
        guest = await open_guest(bare.model_copy(update={"disk": disk}))
        await guest.disk.attach(only_disk=True)
        return guest

    bare = (await vms.bare(MachineConfig())).manifest
    guest = await mounted((await vms.new_disk(bare)).manifest.disk)
    await guest.files.write("/note", b"kept")
    await guest.disk.seal()
    filled = await vms.capture_disk(guest.vm, bare)
    assert filled.manifest.model_copy(update={"disk": bare.disk}) == bare

    larger = bare.model_copy(update={"disk": Volume(2 * bare.disk.size)})
    grown = (await vms.new_disk(larger, filled.manifest.disk)).manifest
    assert grown.disk.size == larger.disk.size and set(filled.blobs) & await blobs.needed([grown])

    await blobs.write_image(tmp_path / "image", filled.manifest, {})
    with tarfile.open(tmp_path / "image") as tar:
        layer = max(tar, key=lambda member: member.size)
        (tmp_path / "layer").write_bytes(tar.extractfile(layer).read())
    disk, _, added = await blobs.stack_layers([{"digest": layer.name[-64:], "file": str(tmp_path / "layer")}])
    assert layer.name[-64:] in set(added) & await blobs.pinned()
    assert await (await mounted(disk)).files.read_all("/note") == b"kept"


async def test_collection_spares_what_a_pin_or_a_root_needs(vms, blobs, parent):
    made = await vms.step(parent, Run(run=bump(5)))
    state = {made.manifest.state}
    pin = await blobs.pin(state)
    await blobs.release(made.pin)
    assert await blobs.collect([parent], state) == (0, set())
    await blobs.release(pin)
    assert await blobs.collect([made.manifest], state) == (0, set())
    assert (await blobs.collect([parent], state, dry_run=True))[0] > 0 and state <= await blobs.digests()

    freed, gone = await blobs.collect([parent], state)

    assert freed > 0 and gone == state and not state & await blobs.digests()


async def test_an_abandoned_capture_leaves_no_blob_and_no_vm(service, vms, blobs, parent):
    made = await vms.step(parent, Run(run=bump(6), wait_for_upload=False))
    before = await service.context.worker.status()
    await blobs.release(made.pin, abandon=True)

    async def is_gone():
        return made.manifest.state not in await blobs.digests()

    await eventually(is_gone)
    assert made.manifest.state not in await blobs.pinned()
    if before.monitor != "firecracker":  # It keeps a VM hot for too short a time to count on.
        assert (await service.context.worker.status()).hot_vms == before.hot_vms - 1


async def test_an_upload_claims_and_sends_blobs_and_names_those_that_are_lost(service, vms, blobs, parent, monkeypatch):
    def claimed():
        return {
            digest for each in repository.entries("claims") for digest in repository.read(each.key).decode().split()
        }

    repository = repository_of(service.settings)
    made = await vms.step(parent, Run(run=bump(7), wait_for_upload=False))
    assert made.manifest.state not in claimed() and not RepositoryBlobs(repository).replicas(made.manifest.state)
    monkeypatch.setattr(blobs, "_rejoin_by", 0, raising=False)  # A cluster that has just started waits for more hosts.

    assert await blobs.upload({*made.blobs, NOWHERE}) == {NOWHERE}

    assert set(made.blobs) <= claimed() and all(map(RepositoryBlobs(repository).replicas, made.blobs))


@pytest.mark.skipif(bool(CLUSTER), reason="the fault is put into this process")
async def test_health_tells_of_a_failing_watch_over_the_disk(service, parent, open_guest):
    async def is_told():
        return service.problems()["background"]

    await open_guest(parent)
    with mock.patch.object(ScratchWatch, "_measure", side_effect=OSError):
        await eventually(is_told)


async def test_a_missing_blob_is_found_out(vms, blobs, parent):
    made = await vms.step(parent, Run(run=bump(8)))
    broken = made.manifest.model_copy(update={"state": NOWHERE})
    await blobs.verify(parent, made.manifest, made.blobs)
    with pytest.raises(Damaged):
        await blobs.verify(parent, broken, [NOWHERE])
    count, _, problems = await blobs.check({"sound": made.manifest, "broken": broken})
    assert count == len(await blobs.needed([made.manifest, broken])) and list(problems.values()) == [["broken"]]


async def test_an_archive_gives_back_its_snapshots_and_a_malformed_one_nothing(vms, blobs, open_guest, tmp_path):
    bare, archive = (await vms.bare(MachineConfig())).manifest, tmp_path / "archive"
    await blobs.write_archive(archive, {"only": (bare, None)}, zstandard.compress(b"records"))
    (snapshots, owned, records, _), _ = await blobs.read_archive(archive)
    [(manifest, _)] = snapshots.values()
    assert zstandard.decompress(records) == b"records"
    assert set(owned["only"]) == await blobs.needed([manifest]) <= await blobs.pinned()
    assert (await (await open_guest(manifest)).health()).uptime > 0

    before = await blobs.pinned()
    archive.write_bytes(b"not an archive")
    with pytest.raises(InvalidRequest):
        await blobs.read_archive(archive)
    assert await blobs.pinned() == before
