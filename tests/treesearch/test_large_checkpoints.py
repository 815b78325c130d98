"""A VM that has dirtied much memory moves to a fresh image, so that its later checkpoints do not read it all again."""

import asyncio
import threading

import pytest

from treesearch.guest.client import GuestClient
from treesearch.models.actions import Run
from treesearch.service import Service
from treesearch.settings import Settings
from vmm import placement
from vmm.machine import PAGE, MachineError
from vmm.memory.image import MemoryImage
from vmm.memory.rereads import MAX_PRIVATE_BYTES, Rereads
from vmm.monitors.qemu import QemuMachine

MIB = 1 << 20
HOLD = "head -c 1M /dev/urandom > /seed; cat $(yes /seed | head -200) > /dev/shm/big"
FREE = "head -c 200M /dev/zero > /dev/shm/big; rm /dev/shm/big"
ECHO = """
import socket
listener = socket.create_server(("127.0.0.1", 8000))
print("listening", flush=True)
connection, _ = listener.accept()
connection.sendall(connection.recv(99) + input().encode())
print("done")
"""


@pytest.fixture(scope="module")
async def service(tmp_path_factory):
    async with Service.open(Settings(data_dir=tmp_path_factory.mktemp("data"), monitor="qemu")) as service:
        yield service


@pytest.fixture
def vms(service):
    return service.context.worker.vms


@pytest.fixture
async def guest(service, vms, monkeypatch):
    monkeypatch.setattr(placement, "_IMAGE_SECONDS", None)  # However busy this host is.
    vm = await vms.open(service.lineage.templates.get("base").manifest)
    yield GuestClient(vms, vm)
    await vms.close(vm)


@pytest.fixture
def small_checkpoint(vms, guest, monkeypatch):
    """Returns the bytes that it read from the monitor, and its manifest."""
    read_pages, counts = QemuMachine.read_pages, []
    monkeypatch.setattr(QemuMachine, "read_pages", lambda self, at: counts.append(len(at)) or read_pages(self, at))

    async def small_checkpoint():
        await guest.run(Run(run="echo step >> /log; sync"))
        counts.clear()
        capture = await vms.capture(guest.vm)
        return sum(counts) * PAGE, capture.manifest

    return small_checkpoint


@pytest.mark.slow
@pytest.mark.parametrize("dirty", [HOLD, FREE], ids=["held", "freed"])
async def test_checkpoints_read_as_little_after_a_large_one_as_before(vms, guest, small_checkpoint, dirty):
    before, _ = await small_checkpoint()
    await guest.run(Run(run=dirty))
    large, _ = await small_checkpoint()
    after, manifest = await small_checkpoint()
    assert large > 200 * MIB and after <= 1.3 * before
    assert vms._instance(guest.vm).placement.private_bytes <= after  # Which is all that the server keeps a copy of.
    look = "wc -l < /log" + "; tail -c 1M /dev/shm/big | cmp - /seed" * (dirty == HOLD)
    for seen in await guest.run(Run(run=look)), (await vms.step(manifest, Run(run=look))).observation:
        assert (seen.exit_code, seen.stdout) == (0, "3\n")
    ended = vms._instance(guest.vm)
    await vms.close(guest.vm)
    assert not ended.placement.private.copy.size


@pytest.fixture
def eager(monkeypatch):
    """Every capture is followed by a move."""
    monkeypatch.setattr(Rereads, "are_worth_a_move", lambda *_: True)


@pytest.mark.slow
async def test_a_terminal_its_stream_and_a_connection_outlive_a_move(vms, guest, eager):
    process = await guest.processes.start(["python3", "-ISc", ECHO], pty=(80, 24))
    async with process.follow() as outputs:
        assert b"listening" in (await anext(outputs)).data

        async def rest():
            return b"".join([output.data async for output in outputs])

        async with await guest.sockets.connect(8000) as connection:
            waiting = asyncio.gather(rest(), connection.receive())
            await connection.send(b"before ")
            old = vms._instance(guest.vm).machine
            await vms.capture(guest.vm)
            await vms.pause(guest.vm)  # It finds the move under way.
            assert vms._instance(guest.vm).machine is not old and not old.alive
            await vms.resume(guest.vm)
            await process.send(b"after\n")
            printed, received = await waiting
    assert (printed.split(), received) == ([b"after", b"done"], b"before after")


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["slow image", "failed restore"])
async def test_a_guest_that_cannot_move_runs_on_where_it_was(vms, guest, small_checkpoint, eager, monkeypatch, fault):
    restore, rebase, written = QemuMachine.restore, MemoryImage._rebase, threading.Event()
    old = vms._instance(guest.vm).machine

    async def run_and_fail(machine, state):
        await restore(machine, state)
        raise MachineError("it did not say that it runs")

    with monkeypatch.context() as broken:
        if fault == "slow image":
            broken.setattr(placement, "_IMAGE_SECONDS", 0)
            broken.setattr(MemoryImage, "_rebase", lambda *arguments: written.wait() and rebase(*arguments))
        else:
            broken.setattr(QemuMachine, "restore", run_and_fail)
        try:
            await small_checkpoint()
            assert (await guest.run(Run(run="cat /log"))).stdout == "step\n"
        finally:
            written.set()
    assert vms._instance(guest.vm).machine is old
    await (wanted := vms._instance(guest.vm).placement._wanted_image).ready()
    assert not wanted.users
    await small_checkpoint()
    assert (await guest.run(Run(run="echo 1 > /proc/sys/vm/drop_caches; cat /log"))).stdout == "step\n" * 2
    assert not old.alive


@pytest.mark.slow
async def test_a_guest_that_is_closed_as_its_move_ends_keeps_no_image(vms, guest, eager, monkeypatch):
    instance, moved = vms._instance(guest.vm), asyncio.Event()
    old, image, kill = instance.machine, instance.image, instance.machine.kill

    async def slow_kill():
        moved.set()
        while not instance._moving.cancelling():
            await asyncio.sleep(0)
        await kill()

    monkeypatch.setattr(old, "kill", slow_kill)
    users = image.users
    await vms.capture(guest.vm)
    await moved.wait()
    await vms.close(guest.vm)
    assert (image.users, instance.image.users) == (users - 1, 0)
    assert not (old.alive or instance.machine.alive)


def test_moves_grow_rarer_for_a_guest_that_dirties_as_much_at_every_step():
    rereads = Rereads()
    assert not any(rereads.are_worth_a_move(MAX_PRIVATE_BYTES) for _ in range(1000))
    assert [step for step in range(20) if rereads.are_worth_a_move(200 * MIB)] == [0, 2, 5, 11, 17]
