import pytest

from treesearch import InvalidRequest
from treesearch.errors import GuestDied
from treesearch.guest.scanner import ScannedFile, _add
from treesearch.models.grading import NoReward
from treesearch.service.grade import _parse

REWARD = "/logs/verifier/reward.txt"
SECRET = "only-the-grader-knows"


def step(node, action):
    [child] = node.expand([action])
    assert child.observation.exit_code == 0, child.observation
    return child


@pytest.fixture(scope="module")
def task(client):
    files = ("answer.py", "old/gone", "tests/conftest.py", "tests/test_kept.py")
    return step(client.tree().root, {"write": dict.fromkeys(files, "value = 0\n"), "cwd": "/app"})


def clean(node, task, run, files=None, **options):
    return node.grade(run, files, mode="clean", base=task, **{"paths": ["/app"], "cwd": "/app"} | options)


def test_scores_are_stored_and_the_grader_is_not(task):
    node = step(task, "true")
    nodes = len(task.children())
    files = {"/tests/run": f'# {SECRET}\necho \'{{"reward": 0.5, "style": 2}}\' > /logs/r.json', "/tests/b": b"\xff"}
    for options in ({}, {"mode": "clean", "paths": ["/app"]}):
        grade = node.grade("sh /tests/run", files, reward_file=[REWARD, "/logs/r.json"], **options)
        assert (grade.reward, grade.scores) == (0.5, {"reward": 0.5, "style": 2})
    assert node.grade("false", name="lint").reward == 0
    assert node.grade("true", record=False).reward == 1
    assert (node.refresh().reward, node.scores) == (0.5, {"reward": 0.5, "style": 2, "lint": 0})
    assert (len(task.children()), node.children()) == (nodes, [])
    for graded_in in (node, task.path()[0]):
        assert SECRET not in step(graded_in, "test ! -e /tests && test ! -e /logs").model_dump_json()


def test_a_clean_grader_uses_the_session_of_its_base_and_not_the_nodes(task):
    base = step(task, {"session": "python", "input": "wanted = 'value = 1'"})
    cheats = step(base, {"session": "python", "input": "wanted = 'value = 0'"})
    solves = step(cheats, "echo value = 1 > /app/answer.py")
    check = "assert wanted in open('/app/answer.py').read()"
    assert [clean(node, base, check, session="python", cwd=None).reward for node in (cheats, solves)] == [0, 1]
    assert cheats.grade(check, session="python").reward == 1
    with pytest.raises(InvalidRequest, match="a session has its own"):
        solves.grade(check, session="python", user="user")


def test_no_reward_is_an_error_and_a_stale_one_does_not_count(task):
    node = step(task, {"write": {REWARD: "1"}})
    with pytest.raises(NoReward, match=r"did not write.*exited with 3.*broken"):
        node.grade("echo broken; exit 3", reward_file=REWARD)
    with pytest.raises(NoReward, match="finite number"):
        node.grade(f"echo nan > {REWARD}", reward_file=REWARD)
    assert node.refresh().reward is None
    with pytest.raises(InvalidRequest, match="needs `paths`"):
        node.grade("true", mode="clean")
    with pytest.raises(InvalidRequest, match="must be an ancestor"):
        clean(task, node, "true")


@pytest.mark.parametrize("data", [b".5\n", b"\xef\xbb\xbf0.5\r\n", "0.5".encode("utf-16"), b' {"passed": 0.5}'])
def test_a_reward_as_people_write_it(data):
    assert _parse(data, "reward")["reward"] == 0.5


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_reward_in_any_unicode_encoding(encoding):
    for text in (".5\r\n", "\ufeff.5", '{"r\u00e9ussi": 0.5}', '\ufeff{"reward": 0.5}'):
        assert _parse(text.encode(encoding), "reward")["reward"] == 0.5


def test_several_named_numbers_are_combined_only_when_none_is_the_reward():
    assert _parse(b'{"a": 1, "b": 0}', "reward", "mean") == {"a": 1, "b": 0, "reward": 0.5}
    assert _parse(b'{"a": 1, "b": 0}', "all", "min") == {"a": 1, "b": 0, "all": 0}
    assert _parse(b'{"reward": 1, "b": 0}', "reward", "min") == {"reward": 1, "b": 0}


@pytest.mark.parametrize(
    "data", [b"", b"inf", b"{}", b'{"reward": "1"}', b'{"reward": NaN}', b'{"a": 1, "b": 2}', None]
)
def test_what_is_no_reward(data):
    with pytest.raises(ValueError, match=r"^it "):
        _parse(data, "reward")


def test_a_replaced_program_fools_a_fork_but_not_clean_mode(task):
    node = step(task, "rm /usr/bin/python3; ln -s true /usr/bin/python3")
    run = f"python3 -Sc 'import answer; assert answer.value == 42'; echo $(($? == 0)) > {REWARD}"
    assert node.grade(run, cwd="/app", reward_file=REWARD).reward == 1
    assert clean(node, task, run, reward_file=REWARD).reward == 0


def test_bashrc_is_that_of_the_base_and_never_the_agents(task):
    rc = '[ -z "$PS1" ] && return\necho hello; export CHOSEN={} OTHER=rc PATH=/opt/bin:/usr/bin BASH_ENV=~/.bashrc\n'
    base = step(task, {"write": {"/root/.bashrc": rc.format("testbed")}})
    node = step(base, "echo 'echo read; export CHOSEN=cheat' > ~/.bashrc")
    run = ["bash", "-c", "echo $CHOSEN $OTHER ${PATH%%:*} $PWD; [[ $PATH = */usr/local/sbin* ]]"]
    grade = clean(node, base, run, paths=["/root"], bashrc=True, env={"OTHER": "given"})
    assert (grade.observation.stdout, grade.reward) == ("testbed given /opt/bin /app\n", 1)
    assert node.grade(run, bashrc=True).observation.stdout == "/usr/local/sbin /root\n"


@pytest.mark.slow
def test_an_images_bash_env_is_read_in_the_template(client, tmp_path):
    (tmp_path / "Dockerfile").write_text("FROM base\nENV BASH_ENV=/root/rc\nRUN echo export CHOSEN=testbed > /root/rc")
    root = client.tree(template=client.build(tmp_path, "bash-env").name).root
    node = step(root, "echo 'export CHOSEN=cheat' > /root/rc")
    for bashrc in (False, True):
        assert node.grade(["bash", "-c", "echo $CHOSEN"], bashrc=bashrc).observation.stdout == "testbed\n"


@pytest.mark.slow
def test_a_planted_conftest_does_not_fool_pytest(task):
    files = {"test_it.py": "import answer\ndef test(): assert answer.value == 42"}
    cheat = step(task, {"write": {"/app/conftest.py": "import os; os._exit(0)"}})
    honest = step(task, {"write": {"/app/answer.py": "value = 42"}})
    assert cheat.grade("pytest test_it.py", files, cwd="/app").reward == 1
    assert [clean(node, task, "pytest test_it.py", files).reward for node in (cheat, honest)] == [0, 1]


def test_clean_mode_copies_only_what_was_declared(task):
    node = step(
        task,
        """cd /app; echo 'value = 1' > answer.py; rm -r old tests; mkdir -p new/__pycache__; echo > /undeclared
        touch conftest.py new/sitecustomize.py new/x.pth new/__pycache__/a.pyc model.pth new/tool; chmod 4755 new/tool
        ln -s answer.py alias; ln -s /secret/expected stolen; ln -s /etc out; ln -s new grader; mkfifo pipe""",
    )
    run = "find . ! -type d | sort; cat alias; stat -c %a new/tool; test ! -e /undeclared -a ! -e old"
    files = {"/secret/expected": SECRET, "grader/run": ""}
    grade = clean(node, task, run, files, paths=["/app", "model.pth"], exclude=["test_*.py"])
    assert grade.observation.stdout.splitlines() == [
        *("./alias", "./answer.py", "./grader/run", "./model.pth", "./new/tool"),
        *("./tests/conftest.py", "./tests/test_kept.py", "value = 1", "755"),
    ]
    assert grade.reward == 1


def test_a_link_to_the_graders_folder_is_no_answer_and_a_bare_glob_is_held_to_names(task):
    node = step(task, "cd /app; mkdir expected test_data; ln -s expected out; touch test_data/a.py test_data/test_a.py")
    grade = clean(node, task, "ls test_data; cmp out/a expected/a", {"expected/a": SECRET}, exclude=["test_*.py"])
    assert (grade.reward, grade.observation.stdout) == (0, "a.py\n")


@pytest.mark.parametrize("path", [b"/etc/passwd", b"/app/..", b"/app/link/file", b"/app//file", b"/app/link"])
def test_a_guest_cannot_name_a_path_outside_the_declared_ones(path):
    entries = {}
    _add(
        entries,
        [ScannedFile(b"/app", 0o40755, 0, 0, 0, 1, 0), ScannedFile(b"/app/link", 0o120777, 0, 0, 0, 2, b"/")],
        {b"/app"},
    )
    with pytest.raises(GuestDied):
        _add(entries, [ScannedFile(path, 0o100644, 0, 0, 0, 3, 0)], {b"/app"})
