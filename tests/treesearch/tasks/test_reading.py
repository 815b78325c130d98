"""What a task's folder means. Nothing here starts a VM."""

import base64
import shutil
from pathlib import Path

import pytest

from treesearch import InvalidRequest, Task
from treesearch.tasks.files import guest_files
from treesearch.tasks.legacy_digest import released_digest
from treesearch.tasks.missing_dependencies import DOWNLOAD, missing, not_asked_for

DOCKERFILE = {"environment/Dockerfile": "FROM base\n"}


def built(task):
    with task._environment.build_arguments([]) as arguments:
        return arguments | {"dockerfile": Path(arguments["dockerfile"]).read_text()}


@pytest.mark.parametrize(
    ("table", "wanted"),
    [
        ("", {"memory_mib": 2048, "vcpus": None, "disk_mib": None, "dockerfile": "FROM base\n", "network": False}),
        ("cpus = 0.5\nmemory_mb = 64\nstorage_mb = 100", {"vcpus": 1, "memory_mib": 256, "disk_mib": None}),
        ('cpus = 2.5\nmemory = "1.5g"\nstorage = "10G"', {"vcpus": 3, "memory_mib": 1536, "disk_mib": 10240}),
        ('docker_image = "a/b:1"', {"dockerfile": "FROM a/b:1\n", "command": ["sh", "-c", "sleep infinity"]}),
        ('healthcheck = {command = "a b", retries = 2}', {"ready": "bash -c 'a b'", "ready_timeout": 70}),
    ],
)
def test_the_environment_becomes_a_build(write, table, wanted):
    arguments = built(Task(write(DOCKERFILE, toml=f"[environment]\n{table}")))
    assert {name: arguments.get(name) for name in wanted} == wanted


@pytest.mark.parametrize(
    ("toml", "files", "named"),
    [
        ("environment.gpus = 1", {}, "gpus = 1"),
        ('environment.tpu = {type = "v4", topology = "2x2"}', {}, "tpu"),
        ('environment.os = "Windows"', {"tests/test.sh": None}, "windows"),
        ("environment.cpus = 64", {}, "cpus is over 32"),
        ("", {"environment/docker-compose.yaml": "services: {}"}, "Compose"),
        ('[[environment.mcp_servers]]\nname = "a"', {}, "mcp_servers"),
        ('environment.skills_dir = "/s"', {}, "skills_dir"),
        ('[[steps]]\nname = "a"', {"instruction.md": None, "tests/test.sh": None}, "[[steps]]"),
        ('verifier.environment.docker_image = "a"', {}, "environment of its own"),
        ('verifier.environment_mode = "separate"', {"tests/Dockerfile": ""}, "environment of its own"),
        ('[[verifier.collect]]\ncommand = "a"', {}, "collect"),
        ('verifier.network_mode = "no-network"', {}, "network"),
    ],
)
def test_what_cannot_be_honoured_is_named(write, toml, files, named):
    [problem] = Task(write(files, toml=toml), network=True).unsupported
    assert named in problem


@pytest.mark.parametrize(
    ("toml", "network"),
    [
        ("", True),
        ("environment.allow_internet = false", False),
        ('environment.network_mode = "no-network"', False),
        ('[environment]\nnetwork_mode = "allowlist"', False),
        ('[agent]\nnetwork_mode = "allowlist"\nallowed_hosts = ["A.b"]', {"allow": ["a.b"], "deny": ["0.0.0.0/0"]}),
    ],
)
def test_a_network_needs_both_the_task_and_the_user(write, toml, network):
    allowed, plain = Task(write(toml=toml), network=True), Task(write(toml=toml))
    assert (allowed.network, allowed.offline) == (network, False)
    assert (plain.network, plain.offline, plain.unsupported) == (False, bool(network), [])


def test_the_hosts_variables_stay_on_the_host(write, monkeypatch):
    monkeypatch.setenv("SECRET", "hidden")
    table = '{A = "${SECRET}", B = "${SECRET:-plain}", C = "$SECRET"}'
    task = Task(write(toml=f"environment.env = {table}\nverifier.env = {table}"))
    assert built(task)["env"] == task._verifier.options["env"] == {"B": "plain", "C": "$SECRET"}
    assert [problem.split(" from")[0] for problem in task.unsupported] == [
        "[environment.env] takes A",
        "[verifier.env] takes A",
    ]


@pytest.mark.parametrize("name", ["instruction.md", "task.toml", "tests/data", "tests/test.sh", "environment"])
def test_the_hosts_files_stay_on_the_host(write, tmp_path, name):
    (tmp_path / "private").write_text("a = 1")
    (write() / name).unlink(missing_ok=True)
    (tmp_path / "task" / name).symlink_to(tmp_path / "private")
    with pytest.raises(InvalidRequest, match=f"{name} is a link that leaves the task"):
        Task(tmp_path / "task")


@pytest.mark.parametrize(
    ("toml", "message"),
    [
        ('environment.docker_image = "/home/me/image.tar"', "docker_image = '/home.*treesearch pull"),
        ('environment.docker_image = "a\\nRUN b"', "docker_image"),
        ('environment.memory = "lots"', 'no size; write "2G"'),
        ('environment = {memory = "1G", memory_mb = 5}', "disagree"),
        ("environment.cpus = nan", r"environment\.cpus = nan"),
        ('environment.allowed_hosts = ["a.b"]', "needs network_mode"),
        ('agent.network_mode = "off"', "agent.network_mode = 'off'.*'no-network'"),
    ],
)
def test_a_bad_setting_is_explained(write, toml, message):
    with pytest.raises(InvalidRequest, match=rf"task\.toml: .*{message}"):
        Task(write(toml=toml))


def test_only_leading_canaries_are_stripped(write):
    text = "<!-- CANARY 1 -->\n # a canary\n\n# Title\n# canary in a mine\n"
    assert Task(write({"instruction.md": text})).instruction == "# Title\n# canary in a mine"


def test_tests_follow_harborignore_and_links_within_the_task(write):
    ignored = {"tests/.harborignore": "*.log\nvenv/\n", "tests/a.log": "", "tests/venv/b": ""}
    folder = write(ignored | {"tests/c/.harborignore": "!kept.log", "tests/c/kept.log": "", "data/d": "4"})
    (folder / "tests/data").symlink_to("../data")
    files = guest_files(folder, "tests")
    assert sorted(files) == ["/tests/c/kept.log", "/tests/data/d", "/tests/test.sh"]
    assert base64.b64decode(files["/tests/data/d"]["base64"]) == b"4"
    (folder / "tests/loop").symlink_to(".")
    with pytest.raises(InvalidRequest, match="a folder that holds it"):
        Task(folder)


def test_a_template_is_named_by_the_environment_and_a_digest_by_all_that_decides_rewards(write):
    first = Task(write(DOCKERFILE, "first"))
    same = Task(write(DOCKERFILE | {"solution/solve.sh": "", "README.md": ""}, "same", 'metadata.a = "b"'))
    assert same.digest() == first.digest()
    sharing = [Task(write(DOCKERFILE | {name: "other"}, name[:4])) for name in ("instruction.md", "tests/data")]
    sharing += [Task(first.folder, clean=["/app"]), Task(first.folder, ports=[80])]
    sharing.append(Task(write(DOCKERFILE, "user", "verifier.user = 5")))
    apart = [Task(write(DOCKERFILE | {"environment/a": ""}, "file")), Task(first.folder, network=True)]
    apart.append(Task(write(DOCKERFILE, "env", 'environment.env.A = "1"')))
    assert {built(task)["name"] for task in sharing} == {built(first)["name"]}
    assert len({built(task)["name"] for task in [first, *apart]}) == 4
    assert len({task.digest() for task in [first, *sharing, *apart]}) == 8
    assert apart[1].digest() == first.digest()  # A search goes on when it is given the network.


def test_the_released_digest_is_kept(write):
    folder = write(DOCKERFILE, toml='[verifier]\ntimeout_sec = 5\n[environment]\nmemory = "1G"')
    for path in (folder / "tests").iterdir():
        path.chmod(0o644)
    assert released_digest(folder) == "61ef7c8bb7382336370052bcea9c7de264ed2e6bfb09c1a74d300bed311a4cd4"
    assert released_digest(write(toml="environment.cpus = 0.5")) is None


def test_tasks_are_found_at_any_depth(write, tmp_path):
    folders = [write(name="a/deep"), write({"tests/test.sh": None, "environment/task.toml": ""}, "broken")]
    write(name=".cache/hidden")
    (tmp_path / "a/loop").symlink_to(tmp_path)
    assert Task.find(tmp_path) == folders and Task.find(folders[0]) == folders[:1]
    shutil.rmtree(folders[0])
    (tmp_path / "a/loop").unlink()
    with pytest.raises(InvalidRequest, match="holds no task"):
        Task.find(tmp_path / "a")
    with pytest.raises(InvalidRequest, match="no folder"):
        Task.find(folders[0])


@pytest.mark.parametrize(
    ("output", "lacking"),
    [
        ("/tests/test.sh: line 9: uv: command not found", {"uv"}),
        ("/tests/test.sh: 2: bats: not found", {"bats"}),
        ("test.sh: line 2: /opt/venv/bin/pytest: No such file or directory", {"pytest"}),
        ("/usr/bin/python: No module named pytest", {"pytest"}),
        ("E   ModuleNotFoundError: No module named 'numpy.linalg'\n=== 1 error in 0.1s ===", {"numpy"}),
        ("curl: (6) Could not resolve host: example.com", {DOWNLOAD}),
        ("test.sh: line 2: greet: command not found", set()),
        ("ModuleNotFoundError: No module named 'solver'", set()),
        ("test.sh: line 2: /app/run: No such file or directory\ncat: out: No such file or directory", set()),
        ("test.sh: line 1: curl: command not found\n====== 2 failed, 1 passed in 0.31s ======", set()),
    ],
)
def test_what_the_tests_lack_is_told_from_what_the_agent_owes(output, lacking):
    assert not_asked_for(missing(output), "Write `greet` and solver.py, so that pytest passes.").keys() == lacking
