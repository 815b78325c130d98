"""A data disk that is nearly full, or full: who fails, who does not, and what is left afterwards."""

import os
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import httpx
import pytest

import treesearch
from storage.cache import BlobCache
from tests.servers import Server, cli, keeps_hot_vms

pytestmark = [pytest.mark.slow, pytest.mark.skipif(os.geteuid() != 0, reason="it mounts a small file system")]

MIB = 1 << 20
RUNAWAY = {"run": "yes | dd of=/big bs=1M iflag=fullblock oflag=direct", "timeout": 900}

FILLS_MEMORY = {"run": ["python3", "-c", "open('/dev/shm/y', 'wb').writelines([b'y' * 2**20] * 200)"], "timeout": 900}


def writes(mib, path="/file"):
    return {"run": f"yes | head -c {mib}M > {path}; sync", "timeout": 900}


class SmallDisk:
    def __init__(self, folder):
        self.folder, self._filler = folder, folder / "filler"
        self.server = Server(folder / "data")

    @property
    def free_mib(self):
        return shutil.disk_usage(self.folder).free // MIB

    @contextmanager
    def leaving(self, mib):
        """Someone else takes all the rest."""
        self.server.wait_for_compression()  # Or it would make room.
        try:
            self.leave(mib)
            yield
        finally:
            self._filler.unlink()

    def leave(self, mib):
        subprocess.run(["sync", "--file-system", self.folder], check=True)
        with self._filler.open("ab", buffering=0) as file:
            if (surplus := self.free_mib - (mib or 1)) > 0:
                os.posix_fallocate(file.fileno(), file.tell(), surplus * MIB)
            with suppress(OSError):
                while not mib:
                    file.write(bytes(4096))


@pytest.fixture(scope="module")
def disk(tmp_path_factory):
    (folder := (home := tmp_path_factory.mktemp("space")) / "disk").mkdir()
    subprocess.run(["mke2fs", "-q", "-t", "ext4", "-m", "0", home / "image", "3G"], check=True)
    subprocess.run(["mount", "-o", "loop", home / "image", folder], check=True)
    yield SmallDisk(folder)
    subprocess.run(["umount", folder], check=True)
    (home / "image").unlink()


@pytest.fixture(scope="module")
def stored(disk):
    with disk.server as server:
        yield server


@pytest.fixture
def client(stored):
    return stored.client if stored.process and stored.process.poll() is None else stored.start()


def says(node_or_box, word):
    if isinstance(node_or_box, treesearch.Node):
        return node_or_box.expand([f"echo {word}"])[0].observation.stdout == f"{word}\n"
    return node_or_box.run(f"echo {word} > /said; sync; cat /said").stdout == f"{word}\n"


@pytest.mark.parametrize("budget", [{"bytes": 10 * MIB}, {}])
def test_a_runaway_step_alone_fails(disk, client, budget):
    root, other = client.tree(budget=budget).root, client.tree().root
    error, cause = (treesearch.BudgetSpent, "bytes budget") if budget else (treesearch.NoSpace, "server's disk")
    with other.branch()[0] as box, disk.leaving(600), ThreadPoolExecutor(1) as pool:
        runaway = pool.submit(root.expand, [{"run": "yes > /big", "timeout": 900}])
        while not runaway.done():
            assert disk.free_mib >= 256 and says(other, "step") and says(box, "sandbox")
        with pytest.raises(error, match=cause):
            runaway.result()
        assert says(box.checkpoint(), "saved") and says(root, "again")


def test_overwritten_scratch_zeros_and_a_small_overshoot_are_no_runaway(client):
    direct = "dd of=/file bs=1M iflag=fullblock oflag=direct conv=notrunc"
    again = f"for _ in $(seq 12); do {direct} < /dev/shm/data; done"
    line = f"set -e; yes | head -c 8M > /dev/shm/data; {again}; {direct} count=100 seek=8 < /dev/zero"
    [child] = client.tree(budget={"bytes": 1000}).root.expand([{"run": line, "timeout": 900}])
    assert child.observation.exit_code == 0 and child.size.stored > 8 * MIB


def test_a_runaway_sandbox_keeps_its_work_and_goes_on_with_a_larger_budget(client):
    tree = client.tree(budget={"bytes": MIB})
    with tree.root.branch()[0] as box:
        box.run("echo mine > /dev/shm/work")
        client.tree().root.expand(["true"])
        for action in (RUNAWAY, "true"):
            with pytest.raises(treesearch.BudgetSpent, match="bytes budget"):
                box.run(action)
        assert client.server()["hot_vms"] or not keeps_hot_vms(client)  # Another tree keeps its cache.
        tree.update(budget={})
        assert box.run("cat /dev/shm/work").stdout == "mine\n"


def test_forks_wait_for_a_pause_that_takes_the_disk_under_its_floor(disk, client):
    with (root := client.tree().root).branch()[0] as box, ThreadPoolExecutor(1) as pool:
        box.run({"run": "yes | dd of=/file bs=1M count=100 iflag=fullblock oflag=direct", "timeout": 900})
        client.gc()
        with disk.leaving(300):
            pausing = pool.submit(box.pause)
            while disk.free_mib >= 256 and not pausing.done():
                time.sleep(0.005)
            root.warm()
            pausing.result()


def test_copies_of_what_a_repository_has_give_way_to_a_step(disk, stored, client):
    root, cache = client.tree().root, BlobCache(stored.data_dir / "store", None)
    for action in (writes(60), {"run": "yes | head -c 30M > /dev/shm/y"}):  # To its scratch, and to its capture.
        client.gc()
        cache.add(cache.whole("0" * 64), [bytes(MIB)] * 250)
        with disk.leaving(310):
            assert root.expand([action])[0].observation.exit_code == 0 and not cache.usage()


def test_a_runaway_grader_gives_no_reward(disk, client):
    [node] = client.tree().root.expand(["true"])
    client.gc()  # Or the images that it frees would make room.
    with disk.leaving(330), pytest.raises(treesearch.NoSpace, match="server's disk"):
        node.grade(**RUNAWAY)
    assert node.refresh().reward is None


def test_memory_images_uploads_and_archives_leave_room_for_others(disk, client, tmp_path):
    [large] = (root := client.tree().root).expand([FILLS_MEMORY])
    client.gc()
    with disk.leaving(340):
        for node, action in ((root, FILLS_MEMORY), (large, "true")):
            with pytest.raises(treesearch.NoSpace):
                node.expand([action])
        upload = {"content": bytes(150 * MIB), "headers": {"X-API-Key": client.api_key}, "timeout": 600}
        assert httpx.post(f"{client.url}/v1/uploads", **upload).status_code == 507
        disk.leave(300)
        with pytest.raises(treesearch.NoSpace):
            client.get_tree(root.tree).save(tmp_path / "archive")
        assert says(root, "room") and disk.free_mib >= 256
    assert says(large, "later")
    large.prune()


def test_a_sandbox_that_meets_a_full_disk_is_unharmed(disk, client):
    with client.tree().root.branch()[0] as box:
        client.gc()
        with disk.leaving(0):
            assert box.run(writes(4)).exit_code == 0
            with pytest.raises(treesearch.NoSpace):
                box.run(RUNAWAY)
        box.run("kill $(grep -lx dd /proc/*/comm | cut -d/ -f3)")
        [child] = box.checkpoint().expand(["echo 3 > /proc/sys/vm/drop_caches; yes | head -c 4M | cmp - /file"])
        assert child.observation.exit_code == 0 and says(box, "well")


def test_sigterm_on_a_full_disk_saves_each_sandbox_or_names_it(disk, stored, client, capfd):
    [box] = client.tree().root.branch()
    box.run("echo mine > /dev/shm/work")
    with disk.leaving(0):
        assert says(box, "full")
        assert stored.stop() == 0
    client = stored.start(max_images=1, spare_monitors=0)  # With few caches to give up.
    with client.sandbox(box.id) as box:
        assert box.run("cat /dev/shm/work /said").stdout == "mine\nfull\n"

    small, large = client.tree().root.branch(2)
    small.run("echo mine > /dev/shm/work")
    large.run(FILLS_MEMORY)
    with disk.leaving(0):
        assert stored.stop() == 1
    log = capfd.readouterr().err
    assert f"Sandbox {large.id} has lost" in log and small.id not in log and "Traceback" not in log
    assert stored.start().sandbox(small.id).run("cat /dev/shm/work").stdout == "mine\n"


def test_on_a_full_disk_commands_work_and_a_server_starts_to_prune(disk, stored, client):
    tree, doomed = client.tree(), client.tree()
    [large], [box] = tree.root.expand([writes(8)]), doomed.root.branch()
    stored.stop()
    with disk.leaving(0):
        for command in ("gc", "check"):
            done = cli(command, "--data-dir", stored.data_dir)
            assert done.returncode == 0, done.stderr
            disk.leave(0)
        client = stored.start()
        for refused in (lambda: client.node(large.id).expand(["true"]), client.node(large.id).warm):
            with pytest.raises(treesearch.NoSpace):
                refused()
        for frees in (client.sandbox(box.id).close, client.get_tree(doomed.id).delete, client.node(large.id).prune):
            disk.leave(0)
            frees()
    assert says(client.get_tree(tree.id).root, "room") and client.check().problems == []


def test_a_projects_quota_holds_for_all_that_stores_but_not_for_a_pause(client, tmp_path):
    [node] = client.tree().root.expand([writes(8)])
    client.get_tree(node.tree).save(archive := tmp_path / "archive")
    client.create_project("small", max_bytes=6 * MIB)
    (context := tmp_path / "context").mkdir()
    (context / "Dockerfile").write_text("FROM base\nRUN yes | head -c 20M > /file")
    with treesearch.Client(client.url, client.create_key("small").key) as member:
        [box] = (root := member.tree().root).branch()

        def refused(*calls):
            for call in calls:
                with pytest.raises(treesearch.BudgetSpent, match="max_bytes quota"):
                    call()

        refused(lambda: member.load_tree(archive), lambda: member.build(context, "app"))
        member.prune_build_cache()
        refused(lambda: root.expand([RUNAWAY]), lambda: box.run(RUNAWAY))
        assert box.pause().node != root.id
        refused(lambda: root.expand(["true"]), lambda: member.pull(archive, "app"))
        box.close()
        client.update_project("small", max_bytes=None)
        assert says(root, "room")
