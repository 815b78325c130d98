"""Servers that share a repository, with real guests."""

import shutil
import time
from contextlib import ExitStack

import pytest

from tests.s3 import altered
from tests.servers import Server, cli
from treesearch import Conflict, NotFound, TreesearchError
from treesearch.errors import Unreachable

COUNTER = "mkfifo /in /out; (n=41; while read _ </in; do n=$((n+1)); echo $n >/out; done) >/dev/null 2>&1 &"
COUNT = "echo >/in; cat /out"


@pytest.fixture
def new_server(tmp_path):
    with ExitStack() as stack:
        yield lambda name: stack.enter_context(Server(tmp_path / name))
    shutil.rmtree(tmp_path)


def step(node, line):
    [child] = node.expand([line])
    assert child.observation.exit_code == 0, child.observation
    return child


def write(path, mib):
    """Leaves none of it in memory, so that a later read has to reach the disk."""
    return f"(head -c {mib}M /dev/urandom >{path}; md5sum {path}; sync; echo 1 >/proc/sys/vm/drop_caches)"


def test_a_tree_outlives_its_server(s3, new_server):
    settings, first, second = s3.settings(), new_server("first"), new_server("second")
    tree = first.start(**settings).tree("work", metadata={"task": 7})
    written = step(tree.root, f"{COUNTER}\n{write('/data', 2)}")
    leaf = step(written, COUNT)
    written.prune(subtree=False)
    leaf.update(reward=0.5, metadata={"note": "é"})
    leaf.backup(1.0)
    tree.save_state(b"trainer", 0)
    assert leaf.wait_uploaded().uploaded
    first.kill()

    client = second.start(**settings)
    assert [record.name for record in client.trees()] == ["work"]
    tree = client.tree("work")
    again = client.node(leaf.id)
    assert (again.reward, again.visits, again.metadata, again.uploaded) == (0.5, 1, {"note": "é"}, True)
    assert (tree.metadata, client.node(written.id).state) == ({"task": 7}, "pruned")
    assert tree.load_state() == (b"trainer", 1)
    child = step(again, f"{COUNT}; md5sum /data")
    assert child.observation.stdout == "43\n" + written.observation.stdout

    # After a restore from nothing, an upload is still the size of the change.
    child.wait_uploaded()
    before = client.server()["uploaded_bytes"]
    [box] = child.branch()
    box.run("head -c 1M /dev/urandom >/more; sync")
    box.checkpoint().wait_uploaded()
    assert 1 << 20 < client.server()["uploaded_bytes"] - before < 6 << 20
    assert not client.check().problems


def test_two_servers_never_lose_each_other_s_work(new_server, tmp_path):
    settings = {"repository": tmp_path / "shared", "hot_memory_mib": 0}
    one, two = new_server("one").start(**settings), new_server("two").start(**settings)
    shared = step(one.tree("work").root, write("/data", 1)).wait_uploaded()

    # They may take turns.
    two.tree("work")
    turn = step(two.node(shared.id), "echo two >/f").wait_uploaded()
    one.tree("work")
    assert one.node(turn.id).read("/f") == b"two\n"

    # One prunes and collects what the other has not even fetched.
    one.node(shared.id).prune()
    one.gc()
    parted = step(turn, "md5sum /data").wait_uploaded()
    assert parted.observation.stdout == shared.observation.stdout
    assert sorted(record.name[:5] for record in one.trees()) == ["work", "work~"]
    with pytest.raises(NotFound):
        one.tree("work") and one.node(parted.id)

    one.tree("work").delete()
    one.gc()
    [record] = one.trees()
    assert one.get_tree(record.name) and one.node(parted.id).read("/f") == b"two\n"

    # Once no one wants the tree, its blobs go.
    one.get_tree(record.name).delete()
    two.tree("work").delete()
    two.gc(), one.gc()
    assert one.trees() == two.trees() == []
    left = {path.name for path in (tmp_path / "shared" / "blobs").iterdir()}
    assert len(left) == one.check().blobs


@pytest.mark.slow
@pytest.mark.waits
def test_an_outage_gives_a_typed_error_and_uploads_resume_after_a_crash(s3, line, new_server):
    settings, server = s3.settings() | {"s3_endpoint": line.endpoint, "hot_memory_mib": 0}, new_server("first")
    client = server.start(**settings)
    root = client.tree("work").root.wait_uploaded()
    line.allowance = 1 << 20
    written = step(root, write("/data", 8))
    assert line.cut.wait(120)
    with pytest.raises(TreesearchError, match=r"not uploaded yet|still uploading"):
        written.wait_uploaded(1)
    assert not client.node(written.id).uploaded
    server.kill()

    line.allowance = float("inf")
    server.start(**settings).node(written.id).wait_uploaded()
    server.stop()

    client = new_server("second").start(**settings)
    client.tree("work")
    near = step(client.node(written.id), "true").wait_uploaded()
    line.allowance = 1 << 20
    with pytest.raises(Unreachable, match="does not answer"):
        near.expand(["md5sum /data"])
    with pytest.raises(Unreachable):
        client.tree("perhaps stored")
    line.allowance = float("inf")
    assert step(near, "md5sum /data").observation.stdout == written.observation.stdout


@pytest.mark.slow
@pytest.mark.waits
def test_a_timeout_that_a_stalled_fetch_caused_is_a_fault_and_an_honest_one_is_not(s3, new_server):
    timeout = 4

    def stall_once(request):
        if request.command == "GET" and "/blobs/" in request.path:
            proxy.alter = lambda request: None
            time.sleep(timeout + 1)

    def read(mib):
        return f"dd if=/data of=/dev/null bs=4k count=1 skip={mib * 256} iflag=direct"

    with altered(s3.port) as proxy:
        settings, first = s3.settings() | {"s3_endpoint": proxy.endpoint}, new_server("first")
        fill = f"dd if=/dev/urandom of=/data bs=1M count=7 oflag=direct conv=fsync; {read(0)}; sleep 0"
        written = step(first.start(**settings).tree("work").root, fill).wait_uploaded()
        first.stop()
        client = new_server("second").start(**settings)
        node = step(client.tree("work").node(written.id), read(0)).wait_uploaded()
        assert node.grade(read(0)).reward == 1  # From here on, only the rest of /data has to be fetched.

        action = {"sequence": ["true", {"run": read(1), "timeout": timeout}], "key": "retried"}
        proxy.alter = stall_once
        with pytest.raises(Unreachable, match="its disk waited"):
            node.expand([action])
        proxy.alter = stall_once
        with pytest.raises(Unreachable, match="its disk waited"):
            node.grade(read(2), timeout=timeout)
        assert not node.children()
        assert node.expand([action])[0].wait_uploaded().observation.exit_code == 0
        assert node.grade(read(2), timeout=timeout).reward == 1

        with node.branch()[0] as box:
            proxy.alter = stall_once
            assert box.run(read(3)).exit_code == 0, "a stall that leaves it time enough is no fault"
            assert proxy.alter is not stall_once
            proxy.asked.clear()
            assert box.run(f"{read(4)}; sleep 600", timeout=timeout).timed_out, "nor does it count against the next"
            assert any("/blobs/" in path for method, path, _ in proxy.asked if method == "GET")
            proxy.alter = stall_once
            with pytest.raises(Unreachable, match="its disk waited"):
                box.run(f"echo done > /began; {read(5)}", timeout=timeout)
            assert box.run("cat /began").stdout == "done\n"
            assert [each.unfinished for each in box.checkpoint().observation.steps] == [False, False, True, False]


@pytest.mark.slow
def test_a_small_cache_stays_small_and_damage_is_mended(new_server, tmp_path):
    server, settings = new_server("data"), {"repository": tmp_path / "shared", "hot_memory_mib": 0}
    # The repository comes late, when a layer has already been repacked.
    client = server.start()
    parent = step(client.tree("work").root, f"{write('/data', 1)}; {write('/junk', 8)} >/dev/null")
    leaf = step(parent, "dd if=/dev/zero of=/junk bs=1M count=8 conv=notrunc,fsync")
    with pytest.raises(Conflict, match="no repository"):
        leaf.wait_uploaded()
    parent.prune(subtree=False)
    repacked = {name for name, path in server.blobs().items() if path.is_symlink()}
    assert repacked
    server.stop()

    client = server.start(**settings)
    client.node(leaf.id).wait_uploaded()
    assert {path.name for path in (tmp_path / "shared" / "parts").iterdir()} == repacked
    assert not repacked & {path.name for path in (tmp_path / "shared" / "blobs").iterdir()}
    cache = server.data_dir / "store" / "cache"
    own = [path for path in cache.iterdir() if path.is_file() and path.stat().st_nlink == 1]
    for path in own:
        path.write_bytes(path.read_bytes()[:-9])
    lost = max(set(cache.iterdir()) - set(own), key=lambda path: path.is_file() and path.stat().st_size)
    (tmp_path / "shared" / "blobs" / lost.name).unlink()
    assert not client.check().problems
    assert own and (tmp_path / "shared" / "blobs" / lost.name).exists()
    server.stop()

    client = server.start(**settings, layer_cache_mib=16)
    assert step(client.node(leaf.id), "md5sum /data").wait_uploaded().observation.stdout == parent.observation.stdout
    assert sum(path.stat().st_size for path in cache.rglob("*") if path.is_file()) <= 16 << 20
    assert not server.blobs()
    server.stop()

    refused = cli(
        "serve", "--data-dir", server.data_dir, "--port", 0, env={"TREESEARCH_REPOSITORY": str(tmp_path / "x")}
    )
    assert refused.returncode == 1 and "not the repository" in refused.stderr
