"""What a guest on gVisor needs the host to do for it, which a VM's own kernel would."""

import asyncio
import os
import signal
from pathlib import Path

import pytest

import treesearch
from tests.servers import wait_for_exit
from tests.witness import LOOK, after, bump, started
from treesearch.models.actions import Run
from treesearch.models.requests import OpenTree
from treesearch.service import Service
from treesearch.settings import Settings
from vmm.machine import MachineConfig

HOLD = 'python3 -c \'import time; held = b"x" * ({} << 20); print("held", flush=True); time.sleep({})\''


@pytest.fixture
def root(client):
    return client.tree(runtime="gvisor").root


def test_a_guest_has_the_size_of_its_template(root):
    [child] = root.expand(["nproc; grep MemTotal /proc/meminfo"])
    assert child.observation.stdout.split() == ["1", "MemTotal:", "524288", "kB"]


def test_a_process_that_outgrows_the_memory_is_killed_and_no_other(root):
    [child] = started(root).expand([f"{HOLD.format(600, 600)} > /dev/null; echo $?; {bump(1)}"])
    assert child.observation.stdout == "137\n" + after(1)


def test_files_do_not_count_as_a_process_memory(root):
    with root.branch()[0] as box:
        assert (
            box.run(f"dd if=/dev/zero of=/big bs=4M count=100 && {HOLD.format(300, 1)}", timeout=600).stdout == "held\n"
        )


def test_a_small_step_stores_little_and_a_chain_stays_hot(root):
    [held] = root.expand(["head -c 20M /dev/urandom > /big"])
    [moved] = held.expand(["cp /big /copy; rm /big"])
    assert moved.timings.start == "hot"
    assert held.size.stored > 20 << 20
    assert moved.size.stored < 1 << 20


def test_a_connection_within_the_guest_survives_a_restore(root):
    start = "import socket; s = socket.create_server(('', 90)); a = socket.create_connection(s.getsockname())"
    [parent] = root.expand([{"session": "python", "input": f"{start}; b = s.accept()[0]; n = a.send(b'sent ')"}])
    reading = "n = a.send(b'{}'); print(b.recv(6, socket.MSG_WAITALL).decode())"
    forks = parent.expand([{"session": "python", "input": reading.format(word)} for word in "ab"])
    assert [fork.observation.stdout for fork in forks] == ["sent a\n", "sent b\n"]
    assert "cold" in {fork.timings.start for fork in forks}


HALF_OPEN = """
import select, socket
held = [socket.create_server(('', 90), backlog=1)]
while len(held) == 1 or select.select([], held[-1:], [], 0.5)[1]:
    held.append(socket.socket()), held[-1].setblocking(False), held[-1].connect_ex(('127.0.0.1', 90))
"""
TUNNEL = """
import fcntl
held = [open('/dev/net/tun', 'rb', 0)]
fcntl.ioctl(held[0], 0x400454CA, b't0'.ljust(16, b'\\0') + b'\\1'.ljust(24, b'\\0'))
"""


@pytest.mark.parametrize(("holding", "named"), [(HALF_OPEN, "backlog"), (TUNNEL, "/dev/net/tun")], ids=["tcp", "tun"])
def test_what_cannot_be_saved_is_refused_and_the_sandbox_runs_on(root, holding, named):
    with root.branch()[0] as box:
        box.run({"session": "python", "input": holding})
        with pytest.raises(treesearch.Incompatible, match=named):
            box.checkpoint()
        box.run({"session": "python", "input": "for each in held: each.close()"})
        [fork] = box.checkpoint().expand([{"session": "python", "input": "print(len(held) > 0)"}])
        assert fork.observation.stdout == "True\n"


def sandboxes_of(data_dir):
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        try:
            command = (process / "cmdline").read_bytes()
        except OSError:
            continue
        if command.startswith(b"runsc-sandbox") and bytes(data_dir) in command:
            found.append(int(process.name))
    return found


@pytest.mark.slow
def test_killed_sandboxes_are_replaced_and_none_outlives_the_server(server):
    parent = started(server.start(runtime="gvisor").tree().root)
    [box] = parent.branch()
    parent.warm()
    for pid in (killed := sandboxes_of(server.data_dir)):
        os.kill(pid, signal.SIGKILL)
    wait_for_exit(killed)
    assert len(killed) >= 2
    assert parent.expand([LOOK])[0].observation.stdout == after()
    with pytest.raises(treesearch.GuestDied):
        box.run(LOOK)

    left = sandboxes_of(server.data_dir)
    assert left
    server.kill()
    wait_for_exit(left)


@pytest.mark.slow
async def test_an_idle_or_overfull_guest_is_stopped_and_a_signal_is_blamed_for_a_timeout(tmp_path):
    async with Service.open(Settings(data_dir=tmp_path, runtime="gvisor")) as service:
        root = (await service.trees.open("default", OpenTree())).root
        [parent] = await service.expander.expand(root, [Run(run="true")])
        [hot] = [each for each in service.context.worker.vms.pool.hot_vms if each.manifest.runtime == "gvisor"]
        async with asyncio.timeout(60):
            while not hot.container._stopped:  # Or it would use CPU while it waits.
                await asyncio.sleep(0.01)
        [child] = await service.expander.expand(parent.id, [Run(run="echo on")])
        assert (child.observation.stdout, child.timings.start) == ("on\n", "hot")

        small = service.lineage.nodes.manifest(root).model_copy(update={"machine_config": MachineConfig(1, 128, 16)})
        filling = Run(run="dd if=/dev/zero of=/big bs=4M count=50; sleep 600", timeout=600)
        with pytest.raises(treesearch.NoSpace, match="outgrown its disk of 16 MiB"):
            await service.context.worker.vms.step(small, filling)

        async with service.context.fork(parent.id) as guest:
            await guest.run(Run(run="true"))
            running = asyncio.create_task(guest.run(Run(run="sleep 600", timeout=1)))
            for number in (signal.SIGSTOP, signal.SIGCONT):
                for pid in sandboxes_of(tmp_path):
                    os.kill(pid, number)
                await asyncio.wait([running], timeout=1.5)
            with pytest.raises(treesearch.Unreachable, match="stood still"):
                await running
