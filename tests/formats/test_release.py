"""The first release, taken from git's history, stores running guests. Today's server must serve them, envd and all."""

import ast
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import treesearch
from envd import features
from storage.sectors import SECTOR
from tests.repository.small import disk, grow, plant
from tests.repository.test_archives import save
from tests.servers import cli
from treesearch.models.requests import OpenTree
from treesearch.service import Service
from treesearch.settings import Settings

pytestmark = pytest.mark.slow

RELEASE = "f260b36"
CHECKOUT = Path(__file__).parents[2]


def as_released(folder, *arguments, **variables):
    program = [sys.executable, "-P", Path(__file__).with_name("released.py"), *arguments]
    environment = os.environ | {"PYTHONPATH": str(folder / "release")} | variables
    return subprocess.run(program, cwd=folder, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds the release's code in `release`."""
    (code := tmp_path_factory.mktemp("released") / "release").mkdir()
    archive = subprocess.run(["git", "-C", CHECKOUT, "archive", RELEASE], capture_output=True)
    if archive.returncode:
        pytest.fail(f"this test needs commit {RELEASE}; run `git fetch --unshallow`. {archive.stderr.decode()}")
    subprocess.run(["tar", "-xC", code], input=archive.stdout, check=True)
    return code.parent


@pytest.fixture(scope="module")
def stored(folder):
    """What the release made in `data`. Its guests hold its own envd, since a guest's build is named by its source."""
    return json.loads(as_released(folder, "store", folder / "data"))


async def test_the_release_refuses_a_displaced_snapshot_by_name_and_leaves_it_whole(folder, tmp_path):
    def server(name):
        return Service.open(Settings(data_dir=tmp_path / name, repository=str(tmp_path / "shared")), with_vms=False)

    async with server("newer") as service:
        tree, data = await plant(service), os.urandom(1600 * SECTOR)
        lender, borrower = [await grow(service, tree.root, at, at + 1600, data) for at in (0, 8)]
        expected = disk(service, borrower)
        await service.replicator._save_all()
        await save(service, tree, tmp_path / "archive")
    shutil.rmtree(tmp_path / "shared" / "claims")  # So that only the tree's log keeps its blobs.
    as_released(folder, "meet", tmp_path, lender, borrower)
    async with server("empty") as service:
        await service.trees.open("default", OpenTree(name="work"))
        assert disk(service, borrower) == expected


def requests_served(code):
    """Each `operation` and `operation.argument` of that code's envd."""
    found = set()
    for path in code.glob("envd/guest/*.py"):
        for function in ast.walk(ast.parse(path.read_text())):
            for decorator in getattr(function, "decorator_list", ()):
                if ast.unparse(decorator).startswith("operation("):
                    name = decorator.args[0].value
                    arguments = function.args.args + function.args.kwonlyargs
                    found |= {name, *(f"{name}.{argument.arg}" for argument in arguments)}
    return found


@pytest.fixture(scope="module")
def added(folder):
    then, now = requests_served(folder / "release"), requests_served(CHECKOUT)
    assert "run.argv" in then and then <= now
    return {name for name in now - then if "." not in name or name.partition(".")[0] in then}


def test_all_that_envd_has_gained_is_named(added):
    assert added == set(features.ADDED), "name each in envd/features.py"


async def test_what_an_old_envd_lacks_is_refused_by_name(folder, stored, added):
    async with (
        Service.open(Settings(data_dir=folder / "data")) as service,
        service.context.fork(stored["node"]) as guest,
    ):
        for name in [*added, "levitate", "run.height"]:
            operation, _, argument = name.partition(".")
            with pytest.raises(treesearch.Incompatible, match=r"needs a newer envd.*treesearch build") as refused:
                await service.context.worker.vms.call(guest.vm, operation, **({argument: None} if argument else {}))
            assert features.ADDED.get(name, name) in refused.value.message
        assert (await guest.processes.run(["cat", "answer"])).stdout == b"1\n"


@pytest.fixture
def old(folder, stored):
    with treesearch.local(folder / "data") as client:
        yield SimpleNamespace(client=client, node=client.node(stored["node"]))


def test_the_released_sdk_finds_all_as_it_was(folder, stored, old):
    address = {"TREESEARCH_URL": old.client.url, "TREESEARCH_API_KEY": old.client.api_key}
    as_released(folder, "resume", json.dumps(stored), **address)


def test_an_old_envd_answers_both_from_c_and_from_python(old):
    """Its C waits in poll, which is system call 7, and its Python in epoll_wait. Only a serial port has the C."""
    line = "until grep -oE '^(7|232) ' /proc/1/syscall; do :; done; echo oh >&2; exit 3"
    # Python keeps a request that comes while it is still awake, so the C may take a few tries.
    node, waits = old.node, []
    while "7 \n" not in waits and len(waits) < 10:
        [node] = node.expand([line])
        assert (node.observation.stderr, node.observation.exit_code) == ("oh\n", 3)
        waits.append(node.observation.stdout)
    assert waits[-1] == ("7 \n" if old.client.hosts()[0].status.monitor == "qemu" else "232 \n")
    assert node.expand([{"run": line, "cwd": "/"}])[0].observation.stdout == "232 \n"


def test_new_options_work_on_old_nodes(old):
    line, options = "echo $CHOSEN >&2; echo $PWD $b", {"bashrc": True, "merge_stderr": True}
    command, session = old.node.expand([{"run": line, **options}, {"session": "shell", "input": line, **options}])
    assert (command.observation.stdout, session.observation.stdout) == ("testbed\n/app\n", "testbed\n/etc 2\n")
    [same] = old.node.expand([{"noop": True}])
    assert same.expand([{"session": "python", "input": "x"}])[0].observation.stdout == "[41]\n"
    for action in ({"agent": "true"}, {"reply": {}}):
        with pytest.raises(treesearch.Incompatible, match="running an agent needs a newer envd"):
            old.node.expand([action])


def test_old_nodes_are_graded_with_bashrc_and_despite_damage_but_not_through_ports(old):
    [node] = old.node.expand(["mv /app /app.bak; echo 'export CHOSEN=cheat' > ~/.bashrc"])
    run = "test -e /app/counter.py; echo $(($? == 0)) > /r; echo $CHOSEN"
    for options in ({}, {"mode": "clean", "paths": ["/app"]}):
        grade = node.grade(run, reward_file="/r", bashrc=True, **options)
        assert (grade.reward, grade.observation.stdout) == (0, "testbed\n")
    with pytest.raises(treesearch.Incompatible, match="`ports` needs a newer envd"):
        node.grade("true", mode="clean", ports=[8000])


def test_an_old_guest_without_its_default_user_is_graded_and_resumed(old):
    [node] = old.client.tree(template="as-user").root.expand(["sudo sed -i /^user/d /etc/passwd"])
    assert node.grade("echo 1 > /logs/r", reward_file="/logs/r").reward == 1
    [box] = node.branch()
    box.pause()
    assert box.run("id -u").stdout == "0\n"
    box.close()


def test_an_old_guest_streams_processes_and_files(old, tmp_path):
    (tmp_path / "up").write_text("uploaded\n")
    with old.node.branch()[0] as box:
        cli("upload", box.id, tmp_path / "up", "/up", client=old.client, check=True)
        ran = cli("exec", box.id, "cat /up - | tee /down; exit 3", client=old.client, input="typed\n")
        assert (ran.stdout, ran.returncode) == ("uploaded\ntyped\n", 3)
        assert cli("download", box.id, "/down", "-", client=old.client).stdout == ran.stdout


def shell(text, name):
    return {"session": "shell", "input": text, "name": name}


def test_a_shell_that_the_release_started_keeps_its_state_when_it_restarts(old):
    steps = [shell("set -e; false", "main"), shell("echo $PWD $A $b", "main")]
    [child] = old.node.expand([{"sequence": steps, "keep_going": True}])
    assert (child.observation.stdout, child.observation.restarted) == ("/etc 1\n", True)


def test_an_old_guest_is_repaired_and_a_rebuilt_template_has_the_new_envd(folder, old):
    steps = ["mv /app /app.bak", "pwd", shell("export N=1; plain=2", "new"), shell("echo $N $plain", "new")]
    steps += [shell("mv /app.bak /app", "new"), shell("echo $N", "new"), "pwd"]
    [child] = old.node.expand([{"sequence": steps}])
    assert child.observation.stdout == "/\n1\n1\n/app\n"
    assert "as a command of its own" in child.observation.steps[2].stderr

    old.client.build(folder / "context", "rebuilt")
    [child] = old.client.tree(template="rebuilt").root.expand([{"sequence": steps}])
    assert child.observation.stdout == "/\n1 2\n1\n/app\n"
