"""Whatever an agent has done to its guest, its node gets a score. A grader that is itself broken gives none."""

import pytest

from tests.treesearch.test_grading import REWARD, step
from tests.treesearch.test_grading_hidden import libc
from treesearch import InvalidRequest, NoReward

slow = pytest.mark.slow
TESTS = {"/tests/test.sh": f"test -f answer && grep -q 42 answer; echo $(($? == 0)) > {REWARD}"}
FILL = "fallocate -l 100G {0}; cat /dev/zero >> {0}; i=0; while mkdir /d$((i += 1)); do :; done; true"
UNMOUNT = libc("umount2(b'/proc', 2)", "umount2(b'/dev', 2)")
DEEP = ["python3", "-Sc", "import os\nfor _ in range(30): os.mkdir('d' * 200); os.chdir('d' * 200); open('f', 'w')"]


@pytest.fixture(scope="module")
def solved(client):
    return step(client.tree().root, {"write": {"/app/answer": "42"}})


def grade(node, base=None, **options):
    options |= {"mode": "clean", "base": base, "paths": ["/app"]} if base else {}
    return node.grade(["bash", "/tests/test.sh"], TESTS, cwd="/app", reward_file=REWARD, **options)


@pytest.mark.parametrize(
    ("damage", "clean", "fork"),
    [
        ("mv /app /app.bak", 0, 0),
        pytest.param("rm -r /app; touch /app", 0, 0, marks=slow),
        pytest.param("rm -r /app; mkfifo /app", 0, 0, marks=slow),
        pytest.param("rm -r /app; ln -s app /app", 0, 0, marks=slow),
        pytest.param("rm answer; mkfifo answer", 0, 0, marks=slow),
        pytest.param(f"{UNMOUNT}; rm -r /etc /proc /usr/bin", 1, 0, marks=slow),
        pytest.param(FILL.format("big"), 1, 0, marks=[slow, pytest.mark.vm_only("A disk")]),
        pytest.param(DEEP, 1, 1, marks=slow),
    ],
    ids=["moved", "a file", "a pipe", "a loop of links", "a pipe inside", "no system", "full disk", "deep"],
)
def test_damage_is_scored(solved, damage, clean, fork):
    node = step(solved, {"run": damage, "cwd": "/app", "timeout": 300})
    assert (grade(node, solved).reward, grade(node).reward) == (clean, fork)
    assert node.refresh().reward == fork


@slow
def test_a_missing_workdir_is_scored(client, tmp_path):
    (tmp_path / "Dockerfile").write_text("FROM base\nWORKDIR /app")
    node = step(client.tree(template=client.build(tmp_path, "workdir").name).root, "mv /app /app.bak")
    for options in ({}, {"mode": "clean", "paths": ["/app"]}):
        assert node.grade("bash /tests/test.sh", TESTS, reward_file=REWARD, **options).reward == 0
        assert node.grade("test -d /app", **options).reward == 0
        assert node.grade(f"[ $PWD != / ] && echo 0.5 > {REWARD}", reward_file=REWARD, **options).reward == 0


@slow
@pytest.mark.vm_only("Huge files")
def test_a_sparse_file_is_copied_without_its_holes(solved):
    node = step(solved, "cd /app; echo start > big; truncate -s 500G big; echo middle >> big; truncate -s 1T big")
    run = "stat -c %s big; head -c 6 big; tail -c +$(((500 << 30) + 1)) big | head -c 7"
    seen = node.grade(run, mode="clean", base=solved, paths=["/app"], cwd="/app").observation
    assert seen.stdout == f"{1 << 40}\nstart\nmiddle\n"


@slow
def test_a_smaller_sparse_file_is_copied_whole_on_any_runtime(solved):
    node = step(solved, "cd /app; echo start > big; truncate -s 99M big; echo middle >> big; truncate -s 200M big")
    run = "stat -c %s big; head -c 6 big; tail -c +$(((99 << 20) + 1)) big | head -c 7"
    seen = node.grade(run, mode="clean", base=solved, paths=["/app"], cwd="/app").observation
    assert seen.stdout == f"{200 << 20}\nstart\nmiddle\n"


@slow
def test_a_declared_working_folder_that_no_ancestor_has_is_the_nodes_to_supply(solved):
    assert solved.grade("true", mode="clean", paths=["/out"], cwd="/out").reward == 0


@slow
def test_a_zero_for_damage_says_so_and_a_broken_grader_gets_none(solved):
    node = step(solved, "rm /usr/bin/bash")
    assert "scored 0, because" in grade(node).observation.stderr
    with pytest.raises(NoReward, match="exited with 127"):
        node.grade(["absent"], reward_file=REWARD)
    with pytest.raises(NoReward, match="could not start: /typo"):
        node.grade("true", cwd="/typo")
    for graded, options in ((node, {"mode": "clean", "paths": ["/app"]}), (node.path()[0], {})):
        with pytest.raises(InvalidRequest, match="could not start: /typo"):
            graded.grade("true", cwd="/typo", **options)


def test_a_grader_that_crashes_on_a_good_answer_gives_no_zero(solved):
    run = f"set -e; cd /app; if grep -q 43 answer; then exit 3; fi; echo 0 > {REWARD}"
    better, clean = step(solved, "echo 43 > /app/answer"), {"mode": "clean", "base": solved, "paths": ["/app"]}
    for options in ({}, clean):
        with pytest.raises(NoReward, match="exited with 3"):
            better.grade(run, reward_file=REWARD, **options)
    assert better.refresh().reward is None
    assert step(solved, "rm -r /app").grade(run, reward_file=REWARD, **clean).reward == 0
