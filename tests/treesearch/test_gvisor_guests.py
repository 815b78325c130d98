"""What a guest on gVisor needs the host to do for it, which a VM's own kernel would."""

import os
import signal
from pathlib import Path

import pytest

import treesearch
from tests.servers import wait_for_exit
from tests.witness import LOOK, after, bump, started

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
