"""Hostile guests, QEMU's confinement, and a server with no privileges. test_machine.py checks live monitors."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import treesearch
from storage import linux
from tests.servers import COMMAND, wait_for_exit
from tests.vmm.unprivileged import NOBODY, reveal
from vmm.bootimage import base_disk, boot_files, cache_dir
from vmm.bootimage.debian import unpacked_packages
from vmm.confinement.cgroups import open_cgroup
from vmm.monitors.qemu import Qemu

as_root = pytest.mark.skipif(os.geteuid(), reason="it needs root")


def python(script):
    return ["python3", "-IS", "-c", f"import ctypes, os; libc = ctypes.CDLL(None)\n{script}"]


# Borrows envd's own descriptor for its channel (pidfd_getfd), since a serial port opens only once.
GARBAGE = """
for number in os.listdir("/proc/1/fd"):
    if os.readlink(f"/proc/1/fd/{number}").startswith(("/dev/vport", "socket:")):
        channel = libc.syscall(438, os.pidfd_open(1), int(number), 0)
        for _ in range(64):
            try:
                os.write(channel, b"\\xc1" + os.urandom(4096) + b"\\xc1")
                print("sent")
            except OSError:
                pass
"""
WRECK_ENVD = """
code = next(line for line in open("/proc/1/maps") if "r-xp" in line)
start, end = (int(each, 16) for each in code.split()[0].split("-"))
os.pwrite(os.open("/proc/1/mem", os.O_RDWR), b"\\xcc" * (end - start), start)
"""


def attack(tree, action, timeout=120):
    """The attacker's observation, or None if it died, once a live sibling and the server have proved unharmed."""
    [sibling] = tree.root.branch()
    with sibling:
        sibling.run("echo before > /dev/shm/kept")
        try:
            [child] = tree.root.expand([{"run": action, "timeout": timeout}])
        except treesearch.GuestDied:
            child = None
        assert sibling.run("cat /dev/shm/kept").stdout == "before\n"
    assert tree.root.expand(["echo after"])[0].observation.stdout == "after\n"
    return child and child.observation


def test_a_panic_is_a_typed_error(tree):
    assert attack(tree, "echo c > /proc/sysrq-trigger; sleep 100") is None


def test_envd_ignores_signals_and_wrecking_it_is_a_typed_error(tree):
    assert attack(tree, "kill -KILL 1; kill -STOP 1; echo alive").stdout == "alive\n"
    assert attack(tree, python(WRECK_ENVD)) is None


def test_garbage_on_the_channel_costs_only_its_sender(tree):
    observation = attack(tree, python(GARBAGE))
    assert observation is None or "sent" in observation.stdout


def test_endless_output_is_cut_short(tree):
    observation = attack(tree, "yes > /dev/ttyS0 & yes", timeout=4)
    assert observation.timed_out and len(observation.stdout) < 2 << 20


@pytest.mark.slow
def test_a_fork_bomb_times_out_or_dies(tree):
    observation = attack(tree, ["bash", "-c", "b() { b | b & }; b; sleep 1000"], timeout=10)
    assert observation is None or observation.exit_code != 0


@pytest.mark.slow
def test_a_memory_hog_is_killed_inside_its_guest(tree):
    assert attack(tree, "dd if=/dev/zero of=/dev/null bs=1M count=1 && exec tail /dev/zero", 600).exit_code == 137


@pytest.mark.slow
def test_a_full_disk_is_the_commands_error(tree):
    observation = attack(tree, "fallocate -l 100G /hog; head -c 64M /dev/zero > /more")
    assert observation.exit_code == 1 and "head: " in observation.stderr and "No space left" in observation.stderr


def test_qemu_can_open_only_the_files_that_it_is_given():
    jail = Qemu("tcg").jail
    if "files" not in jail.protections:
        pytest.skip("this kernel has no Landlock")
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o777)
        own, other = Path(folder, "own"), Path(folder, "other")
        for file in (own, other):
            file.write_text(file.name)
            file.chmod(0o666)
        done = jail.run(["sh", "-c", f"cat {own} {other}; echo more >> {own}; ls {folder}; touch {folder}/new"], [own])
        assert (done.stdout, done.stderr.count(b"Permission denied")) == (b"own", 3)
        assert own.read_text() == "ownmore\n"


@as_root
def test_a_killed_server_leaves_no_monitor_and_no_cgroup(server):
    with open_cgroup() as ours:
        homes = {folder.parent for folder in ours.folders.values()}
    server.start().tree().root.branch()
    made = [folder for home in homes for folder in home.glob(f"treesearch-{server.process.pid}-*")]
    monitors = {
        int(pid) for folder in made for file in folder.glob("*/cgroup.procs") for pid in file.read_text().split()
    }
    assert monitors and len(made) == len(homes)
    server.kill()
    wait_for_exit(monitors)
    give_up = time.monotonic() + 60
    while any(folder.exists() for folder in made):  # The kernel reports nothing when a cgroup goes.
        assert time.monotonic() < give_up
        time.sleep(0.05)


@as_root
@pytest.mark.slow
def test_an_ordinary_user_without_kvm_or_fuse_runs_the_demo_and_is_told_what_is_missing():
    cache = cache_dir()
    built = [*vars(boot_files(cache, print)).values(), base_disk(cache, print), unpacked_packages(cache, print)]
    with tempfile.TemporaryDirectory() as home, ThreadPoolExecutor(1) as throwaway:
        (shelf := Path(home, ".cache/treesearch/guest")).mkdir(parents=True)
        subprocess.run(["cp", "-a", "--sparse=always", *built, shelf], check=True)
        subprocess.run(["chown", "-hR", f"{NOBODY}:{NOBODY}", home], check=True)
        (locked := Path(home, "locked")).touch(0o000)

        def as_nobody(*arguments):
            linux.own_mounts()
            reveal({Path(each).resolve() for each in (sys.base_prefix, sys.prefix, Path(__file__).parents[2])})
            for device in filter(os.path.exists, ("/dev/kvm", "/dev/fuse")):
                linux.mount(locked, device, flags=linux.BIND)
            user = [shutil.which("setpriv"), f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
            env = {"HOME": home, "PATH": "/usr/local/bin:/usr/bin:/bin"}
            return subprocess.run([*user, COMMAND, *arguments], env=env, cwd=home, capture_output=True, text=True)

        Path(home, "add.py").write_text("def add(a, b):\n    return a - b")
        Path(home, "cases").write_text("[[1, 2], 3]\n[[4, 7], 11]\n")
        done = throwaway.submit(as_nobody, "doctor").result()
        demo = throwaway.submit(as_nobody, "demo", "--program", "add.py", "--cases", "cases").result()
    assert demo.returncode == 0 and "+    return a + b" in demo.stdout, demo.stdout + demo.stderr
    assert done.returncode == 0, done.stdout + done.stderr
    findings = {finding["check"]: finding for finding in json.loads(done.stdout)}
    assert findings["fork"]["status"] == "ok"
    assert "emulated" in findings["monitor"]["detail"]
    for name in ("user", "cpu", "memory", "pids"):
        assert findings[f"protection: {name}"]["status"] == "warning"
        assert "as root" in findings[f"protection: {name}"]["fix"]
    assert (findings["protection: files"]["status"] == "ok") == ("files" in Qemu("tcg").jail.protections)
