"""What other distributions do differently, simulated in namespaces and folders of the tests' own."""

import os
import re
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from tests.vmm.unprivileged import as_nobody, give_away, may_make_namespaces
from vmm.bootimage import debian

CHECKOUT = Path(__file__).parents[1]
as_root = pytest.mark.skipif(os.geteuid(), reason="it needs root")
with_fuse = pytest.mark.skipif(not os.path.exists("/dev/fuse"), reason="this host has no FUSE")


def program(path, script):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return path


def python(script, *arguments):
    return [sys.executable, "-c", script, *arguments]


def output(command, status=0, **options):
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)
    assert done.returncode == status, done.stdout
    return done.stdout


def on_host_where(changes, command):
    """`command`, in a mount namespace of its own that these lines of shell have changed."""
    return ["unshare", "--mount", "sh", "-ec", f'{changes}\nexec "$@"', "sh", *command]


@pytest.fixture
def home(tmp_path):
    (tmp_path / "cache").mkdir()
    give_away(tmp_path)
    return tmp_path


def fusermount_allows(pattern, home):
    """As Ubuntu's AppArmor profile does since 25.04, by the place of the mount."""
    refusal = 'echo "fusermount3: mount failed: Permission denied" >&2; exit 1'
    check = f'for place; do :; done; case $place in {pattern}) exec /var/lib/fusermount3 "$@";; esac; {refusal}'
    real = Path(shutil.which("fusermount3")).resolve()
    return f"""
        mount -t tmpfs -o mode=777 tmpfs /var/lib
        cp -p {real} /var/lib/fusermount3
        mount --bind {program(home / "fusermount3", check)} {real}"""


DISKS = """
import os, select, shutil, signal
from pathlib import Path
from storage.disk.client import DiskServer
from storage.store import Store

def traces():
    mounts = Path("/proc/self/mounts").read_text().splitlines()
    return {line.split()[1] for line in mounts} | {str(each) for each in Path("/tmp").glob("treesearch-disks-*")}

def start():
    (run := Path("/var/lib/treesearch/run")).mkdir(parents=True, exist_ok=True)
    server = DiskServer(Store(run.parent), run / "disks")
    with server.open(512, run / os.urandom(4).hex(), "fuse").endpoint.open("rb", buffering=0) as disk:
        assert disk.read(512) == bytes(512)
    return server, (run / "disks").resolve()

def kill(server, helpers_too):
    pid = server._process.popen.pid
    helpers = [each for file in Path(f"/proc/{pid}/task").glob("*/children") for each in file.read_text().split()]
    for each in [*helpers * helpers_too, pid]:
        os.kill(int(each), signal.SIGKILL)
    server._process.popen.wait()
"""


@as_root
@with_fuse
def test_root_needs_no_fusermount_and_its_mount_goes_after_a_crash(home):
    script = """
server, place = start()
assert str(place) == "/var/lib/treesearch/run/disks" and str(place) in traces()
with open("/proc/self/mounts") as changes:
    kill(server, helpers_too=False)
    while str(place) in traces():
        assert select.select([], [], [changes], 120)[2], "the mount stays"
start()[0].close()
assert str(place) not in traces()
"""
    assert "fusermount3" not in output(on_host_where(fusermount_allows("nowhere", home), python(DISKS + script)))


@as_root
@with_fuse
def test_roots_unmounter_starts_without_a_word_from_the_mount(tmp_path):
    script = """
import os, sys
from storage.disk.mounts import unmount_at_exit
from storage import linux
with open("/dev/fuse", "r+b", buffering=0) as silent:
    linux.mount("silent", sys.argv[1], "fuse", options=f"fd={silent.fileno()},rootmode=40000,user_id=0,group_id=0")
    unmounter = unmount_at_exit(sys.argv[1])
unmounter.communicate()
assert os.listdir(sys.argv[1]) == []
"""
    output(on_host_where("", python(script, tmp_path)), timeout=120)


@as_root
@with_fuse
def test_a_user_mounts_where_fusermount_allows_and_the_next_server_clears_up_after_a_crash(home):
    script = """
server, first = start()
assert first.parent == Path("/tmp")
kill(server, helpers_too=True)
shutil.rmtree("/var/lib/treesearch/run")
assert str(first) in traces()
server, second = start()
assert str(first) not in traces() and str(second) in traces()
server.close()
assert str(second) not in traces()
"""
    output(on_host_where(fusermount_allows("/tmp/*", home), [*as_nobody(home), *python(DISKS + script)]))


@as_root
@with_fuse
@pytest.mark.parametrize(("devices", "fix"), [(["/dev/fuse"], "apparmor.d/local/fusermount3"), ([], "chmod 666")])
def test_a_mount_that_cannot_be_made_names_its_fix(home, devices, fix):
    command = [*as_nobody(home, devices=devices), *python(DISKS + "start()")]
    assert fix in output(on_host_where(fusermount_allows("nowhere", home), command), 1).splitlines()[-1]


OBSTACLE = "from vmm.confinement import userns; print(userns.obstacle())"


@as_root
def test_a_host_without_user_namespaces_is_told_a_fix_that_works(home):
    if not may_make_namespaces():
        pytest.skip("it needs user namespaces for ordinary users")
    # Every user namespace has a limit of its own, so this one can forbid them for real.
    plain = 'setpriv --inh-caps=-all --ambient-caps=-all "$@"'
    script = f"""
        echo 0 > /proc/sys/user/max_user_namespaces
        {plain}
        echo 15000 > /proc/sys/user/max_user_namespaces
        {plain}"""
    user = [*as_nobody(home), "unshare", "--map-user=1000", "--map-group=1000", "--keep-caps"]
    before, after = output([*user, "sh", "-ec", script, "sh", *python(OBSTACLE)]).splitlines()
    assert "sudo sysctl -w user.max_user_namespaces=15000" in before and after == "None"


FIRECRACKER = """
import asyncio, sys
from pathlib import Path
from vmm.monitors.firecracker.machine import Firecracker
from vmm.machine import LaunchConfig, MachineConfig
Path("vm").mkdir()
launch = LaunchConfig(MachineConfig(), Path("vm").absolute(), Path("image"), Path("disk"))
asyncio.run(Firecracker(Path(sys.argv[1])).prepare(launch))
"""


@as_root
def test_firecracker_names_apparmor_where_it_limits_user_namespaces(home):
    refusal = 'echo "unshare: write failed /proc/self/uid_map: Operation not permitted" >&2; exit 1'
    ubuntu = f"""
        mount --bind {program(home / "unshare", refusal)} {shutil.which("unshare")}
        mount -t tmpfs tmpfs /proc/sys/kernel
        echo 1 > /proc/sys/kernel/apparmor_restrict_unprivileged_userns"""
    firecracker = program(home / "firecracker", "echo Firecracker v1.17.0")
    error = output(on_host_where(ubuntu, [*as_nobody(home), *python(FIRECRACKER, firecracker)]), 1).splitlines()[-1]
    assert "AppArmor" in error and "sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0" in error


@as_root
def test_a_user_with_no_range_of_ids_is_given_a_free_one(home):
    (ranges := home / "ranges").write_text("ada:100000:65536\nbob:231072:65536\n")
    ranges.chmod(0o644)
    host = f"mount --bind {ranges} /etc/subuid; mount --bind {ranges} /etc/subgid"
    build = python("from pathlib import Path; from vmm import bootimage; bootimage.base_disk(Path('cache'), print)")
    env = os.environ | {"TREESEARCH_DEBIAN_MIRROR": "http://127.0.0.1:1"}
    # The base disk asks for fakeroot before it gets this far.
    env["PATH"] += f":{program(home / 'bin/fakeroot', 'exit 1').parent}"
    error = output(on_host_where(host, [*as_nobody(home), *build]), 1, env=env)
    fix = re.search(r"nobody has no range of ids in /etc/subuid; run `(.*?)`", error)[1]
    assert fix == "echo 'nobody:296608:65536' | sudo tee -a /etc/subuid /etc/subgid"
    check = python("from vmm.confinement import userns; print(userns.missing_ids())")
    assert "no range" not in output(on_host_where(f"{host}; {fix.replace('sudo ', '')}", [*as_nobody(home), *check]))


@as_root
@pytest.mark.slow
def test_debians_archive_is_verified_with_no_keys_from_the_host(tmp_path):
    script = """
import sys
from pathlib import Path
from vmm.bootimage import debian
debian.KEYS = Path(sys.argv[1])
debian.bootstrap(Path(sys.argv[2]), ["--variant=extract", "--include=tcc"], "Test", print)
"""
    keyless = "mount -t tmpfs tmpfs /etc/apt/trusted.gpg.d; mount -t tmpfs tmpfs /usr/share/keyrings"
    archive, no_keys = tmp_path / "tcc.tar", tmp_path / "none.gpg"
    no_keys.touch()
    assert "is not signed" in output(on_host_where(keyless, python(script, no_keys, archive)), 1)
    output(on_host_where(keyless, python(script, debian.KEYS, archive)))
    with tarfile.open(archive) as files:
        assert "./usr/bin/tcc" in files.getnames()


@pytest.mark.parametrize(("mirror", "others"), [("", set()), ("http://127.0.0.1:1", {"ppa.gpg"})])
def test_the_hosts_other_keys_are_trusted_only_for_a_named_mirror(tmp_path, monkeypatch, mirror, others):
    for name in ("ppa.gpg", "debian-archive-forky-automatic.asc"):
        (tmp_path / name).touch()
    monkeypatch.setattr(debian, "_HOST_KEYS", tmp_path)
    monkeypatch.setenv("TREESEARCH_DEBIAN_MIRROR", mirror)
    with debian._trusted_keys() as folder:
        assert set(os.listdir(folder)) == {"trixie.asc", "debian-archive-forky-automatic.asc", *others}


def only(folder, *names):
    """An environment whose PATH holds these programs, and whatever else is put in `folder`."""
    folder.mkdir(exist_ok=True)
    for name in ("bash", *names):
        (folder / name).symlink_to(shutil.which(name))
    return {"PATH": str(folder), "HOME": str(folder.parent)}


def test_a_user_whom_sudo_refuses_is_told_what_to_ask_for(tmp_path):
    env = only(tmp_path / "bin")
    for name, script in {"id": "echo 1000", "apt-get": "echo apt ran", "sudo": "echo not a sudoer; exit 1"}.items():
        program(tmp_path / "bin" / name, script)
    said = output([CHECKOUT / "scripts/system-packages", "run"], 1, env=env)
    assert re.search(r"Have someone run.*\n.*apt-get install .*qemu-system-x86 .*uidmap", said)
    assert "apt ran" not in said


def test_an_old_python_is_replaced_or_else_named(tmp_path):
    (tmp_path / "scripts").mkdir()
    script = shutil.copy(CHECKOUT / "scripts/python-packages", tmp_path / "scripts")
    (tmp_path / ".tools/bin").mkdir(parents=True)
    (tmp_path / ".tools/bin/uv").symlink_to(CHECKOUT / ".tools/bin/uv")
    program(tmp_path / "bin/python3", "echo Python 3.10.12")
    env = only(tmp_path / "bin", "dirname") | {"UV_PYTHON_INSTALL_MIRROR": f"file://{tmp_path}/mirror"}
    said = output([script], 1, env=env)
    assert "has Python 3.10.12" in said and re.search(r"mirror/\d+/cpython-3\.14\.", said) and "UV_PYTHON=" in said
