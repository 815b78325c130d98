"""branch, checkpoint and rollback."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

import treesearch
from tests.witness import LOOK, after, bump, seen_from, started

ROLLBACKS = int(os.environ.get("SOAK_ROLLBACKS", 6))  # `make soak` asks for more.


@pytest.fixture
def box(tree):
    [box] = started(tree.root).branch()
    with box:
        yield box


def test_rollback_reaches_a_cousin_and_deletes_nothing(tree, box):
    left, right = tree.node(box.node).expand([bump(1), bump(2)])
    [cousin] = right.expand([bump(20)])
    box.rollback(left).run(bump(10))
    mine = box.checkpoint()
    assert (mine.parent, mine.action["run"], mine.observation.stdout) == (left.id, bump(10), after(1, 10))
    assert box.rollback(cousin).node == cousin.id
    assert box.run(LOOK).stdout == after(2, 20)
    assert seen_from(mine) == after(1, 10)


def test_a_checkpoint_keeps_each_action_with_its_result(box):
    actions = [{"run": "echo one; echo bad >&2; exit 3"}, *[{"noop": True}] * 120, {"run": "echo two"}]
    for action in actions:
        box.run(action)
    node = box.checkpoint()
    seen, (first, *_, last) = node.observation, node.observation.steps
    assert node.action == {"sequence": actions, "keep_going": True}
    assert (seen.exit_code, seen.exit_codes, seen.stdout, seen.dropped) == (3, [3] + [0] * 121, "one\ntwo\n", 0)
    assert (first.stdout, first.stderr, last.stdout, last.stderr) == ("one\n", "bad\n", "two\n", "")
    assert box.checkpoint().action is None


def test_a_pause_lists_the_action_that_it_interrupts(client, box):
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(box.run, slow := "touch /begun; sleep 999", timeout=999)
        box.run(waiting := "until test -e /begun; do sleep 0.1; done")
        box.pause()
        assert isinstance(call.exception(), treesearch.Conflict)
    node = client.node(box.node)
    steps = zip(node.action["sequence"], node.observation.steps, strict=True)
    assert {action["run"]: step.unfinished for action, step in steps} == {slow: True, waiting: False}


def test_a_retry_under_a_key_runs_once_until_a_rollback_undoes_it(box):
    with ThreadPoolExecutor(2) as pool:
        assert [each.stdout for each in pool.map(lambda _: box.run(bump(1), key="k"), range(3))] == [after(1)] * 3
    with pytest.raises(treesearch.Conflict, match="another action"):
        box.run(bump(2), key="k")
    assert box.run(bump(1)).stdout == after(1, 1)
    box.rollback(box.node).run(bump(1), key="k")
    assert box.run(LOOK).stdout == after(1)


def test_ten_pauses_keep_files_and_memory(box):
    for step in range(1, 11):
        box.run(f"echo {step} > /file{step}; {bump(step)}")
        assert box.pause().state == "paused"
    assert box.run(LOOK).stdout == after(*range(1, 11))
    assert sorted(map(int, box.run("cat /file*").stdout.split())) == list(range(1, 11))


def test_a_second_checkpoint_holds_only_what_changed_since_the_first(box):
    copies = "for i in $(seq 32); do echo; cat /dev/shm/seed; done"  # Each is shifted, so no two pages are equal.
    box.run(f"head -c 1M /dev/urandom > /dev/shm/seed; {copies} > /dev/shm/a")
    first = box.checkpoint()
    box.run("head -c 1M /dev/urandom > /dev/shm/b")
    second = box.checkpoint()
    assert first.size.memory > 32 << 20 and 1 << 20 < second.size.stored < 3 << 20
    compare = f"{copies} | cmp - /dev/shm/a"
    assert [node.expand([compare])[0].observation.exit_code for node in (first, second)] == [0, 0]
    assert second.read("/dev/shm/b") == box.read("/dev/shm/b")


def test_contents_that_change_back_are_captured(tree):
    """Midway the page equals the image again, but not the parent node."""
    fill = "head -c 8192 /dev/zero | tr '\\0' {} | dd of=/dev/shm/page conv=notrunc"
    [parent] = tree.root.expand([fill.format("A")])
    parent.read("/dev/shm/page")  # Ends its hot VM, so that the sandbox starts from an image of it.
    nodes = []
    with parent.branch()[0] as box:
        for letter in "BAB":
            box.run(fill.format(letter))
            nodes.append(box.checkpoint())
    assert [node.read("/dev/shm/page") for node in nodes] == [b"B" * 8192, b"A" * 8192, b"B" * 8192]


def test_a_checkpoint_under_a_running_command_loses_and_doubles_nothing(box):
    box.run("mkfifo /halfway /go")
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(box.run, "seq 1 20000; echo > /halfway; read x < /go; seq 20001 40000", timeout=600)
        box.run("read x < /halfway")
        node = box.checkpoint()
        box.run("echo > /go")
        assert running.result().stdout.split() == [str(i) for i in range(1, 40001)]
    assert node.expand([f"echo > /go; {bump(1)}"])[0].observation.stdout == after(1)


def test_restoring_at_once_after_a_checkpoint_reseeds_again(box):
    draws = set()
    for _ in range(2):
        node = box.checkpoint()
        draws |= {box.rollback(node).run("od -N16 -x /dev/urandom").stdout for _ in range(2)}
    assert len(draws) == 4


def test_no_reply_comes_from_before_a_rollback(tree, box):
    targets = tree.node(box.node).expand([bump(1), bump(2)])
    for i in range(ROLLBACKS):
        assert box.rollback(targets[i % 2]).run(bump(i)).stdout == after(i % 2 + 1, i)


def test_rollback_ends_a_running_command(box):
    box.run("mkfifo /begun")
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(box.run, "echo > /begun; sleep 999", timeout=999)
        box.run("read x < /begun")
        box.rollback(box.node)
        assert isinstance(running.exception(), treesearch.Conflict)
    assert box.run(LOOK).stdout == after()


@pytest.mark.vm_only("Linux's own interfaces")
def test_rollback_revives_a_dead_guest(box):
    with pytest.raises(treesearch.GuestDied):
        box.run("echo c > /proc/sysrq-trigger")
    with pytest.raises(treesearch.GuestDied):
        box.checkpoint()
    assert box.rollback(box.node).run(LOOK).stdout == after()


def test_a_refused_rollback_leaves_the_sandbox_as_it_was(client, tree, box):
    [pruned] = tree.root.expand(["true"])
    pruned.prune()
    box.run(bump(7))
    for target, error in [(pruned, "pruned"), (client.tree().root, "another tree"), ("nothing", "no node")]:
        with pytest.raises(treesearch.TreesearchError, match=error):
            box.rollback(target)
    assert box.run(LOOK).stdout == after(7)
