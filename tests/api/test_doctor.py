"""`doctor --deep`. Each check runs on real guests, and is shown a fault that it must find."""

import json
import os
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest

from tests.servers import cli
from treesearch import Node, Sandbox
from treesearch.doctor import benchmark, clocks, isolation, verbs
from treesearch.doctor.findings import Finding, run_check
from treesearch.doctor.host import vm_creation
from treesearch.doctor.report import DoctorReport
from treesearch.settings import Settings


@pytest.mark.slow
def test_the_report_is_whole_and_nothing_of_the_users_is_touched(tmp_path):
    (tmp_path / "config.toml").write_text(f'repository = "{tmp_path}/shared"\nmax_vms = 1\n')
    done = cli(
        "doctor", "--deep", "--data-dir", tmp_path / "data", env={"TREESEARCH_CONFIG": f"{tmp_path}/config.toml"}
    )
    assert done.returncode == 0, done.stdout + done.stderr
    rows = [line.split()[:2] for line in done.stdout.splitlines()]
    for group, count in {"verb:": 5, "clock:": 4, "isolation:": 6, "benchmark:": 2}.items():
        assert rows.count(["ok", group]) == count, done.stdout
    for fact in ("treesearch", "distribution", "kernel", "cpu", "monitor", "accelerator", "disk transport", "cgroups"):
        assert f"\n{fact}: " in done.stdout
    assert str(tmp_path) not in done.stdout and f"{Path.home()}/" not in done.stdout
    assert "18 of 18" in done.stderr
    assert os.listdir(tmp_path) == ["config.toml"]


def test_a_host_that_runs_no_guest_still_gets_a_report(tmp_path):
    (tmp_path / "lineage.db").write_text("no database" * 100)
    options = "--monitor", "firecracker", "--accelerator", "auto", "--firecracker", tmp_path / "missing"
    done = cli("doctor", "--deep", "--json", "--data-dir", tmp_path, *options)
    report = json.loads(done.stdout)
    assert done.returncode == 1 and report["system"]["monitor"] == "none" and str(tmp_path) not in done.stdout
    assert [each["check"] for each in report["checks"] if each["status"] == "failed"] == ["stored snapshots", "monitor"]


def test_a_report_names_nobody_and_quoted_text_stays_text(monkeypatch):
    monkeypatch.setenv("HOME", "/srv/people/ada")
    monkeypatch.setenv("USER", "ada")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "opensesame1")
    monkeypatch.setattr(socket, "gethostname", lambda: "gpu7.lab.example")
    settings = Settings(data_dir="/mnt/ada_runs", api_key="swordfish99")
    said = (
        "ada at gpu7 (gpu7.lab.example) cannot adapt /srv/people/ada/kernel, /mnt/ada_runs/run or /home/bob/x\n"
        "```\n\x1b[2J swordfish99 opensesame1 https://me:word@mirror.lab/debian"
    )
    text = DoctorReport.of(settings, None, [Finding("monitor", "failed", said, "Ask ada.")]).markdown()
    assert "<user> at <host> (<host>) cannot adapt ~/kernel, <data>/run or ~/x" in text
    assert "\\x1b[2J <key> <key> https://<host>/debian" in text and "Fix: Ask <user>." in text
    assert [line for line in text.splitlines() if line[:4].lstrip().startswith("`")][1:] == ["```text", "```"]


def test_a_check_that_breaks_is_only_a_failed_check():
    assert run_check("odd", lambda: str(1 / 0)) == Finding("odd", "failed", "ZeroDivisionError: division by zero")


# Faults


def rewritten(owner, old, new):
    """Commands that have `old` in them get `new` in its place."""

    def fault(patch):
        name = "expand" if owner is Node else "run"
        real = getattr(owner, name)

        def change(self, given, **options):
            given = [each.replace(old, new) for each in given] if owner is Node else given.replace(old, new)
            return real(self, given, **options)

        patch.setattr(owner, name, change)

    return fault


def siblings_follow_each_other(patch):
    real = Node.expand
    patch.setattr(Node, "expand", lambda node, all, **_: [node := real(node, [each])[0] for each in all])


def siblings_are_one_vm(patch):
    real, close = Node.branch, Sandbox.close

    def close_once(box):
        with suppress(Exception):
            close(box)

    patch.setattr(Node, "branch", lambda node, count=1: real(node) * count)
    patch.setattr(Sandbox, "close", close_once)


def ignored(owner, name):
    return lambda patch: patch.setattr(owner, name, lambda self, *_, **__: self)


def prune_only_pretends(patch):
    real = Node.prune
    patch.setattr(Node, "prune", lambda node, **options: real(node, dry_run=True, **options))


FAULTS = {
    "expand": (verbs.expand, siblings_follow_each_other, "'3=+1+2' and not '2=+2'"),
    "branch": (verbs.branch, siblings_are_one_vm, "in its sibling"),
    "rollback": (verbs.rollback, ignored(Sandbox, "rollback"), "after a rollback"),
    "prune": (verbs.prune, prune_only_pretends, "could still be expanded"),
    "never paused": (clocks.pause, ignored(Sandbox, "update"), "was never paused"),
    "date after a pause": (clocks.pause, rewritten(Sandbox, "date +", "date -d '-1 hour' +"), "date is off by -3"),
    "memory": (isolation.memory, siblings_are_one_vm, "appeared in the other's"),
    "disk": (isolation.disk, siblings_are_one_vm, "reached the other"),
    "randomness": (isolation.randomness, rewritten(Node, "od ", "ln -sf zero /dev/urandom; od "), "same bytes"),
    "network": (isolation.network, rewritten(Sandbox, "cat /proc", "echo wlan0: 0; cat /proc"), "wlan0"),
    "balloon": (lambda client: isolation.balloon(client, False), rewritten(Node, "cat ", "echo 0x0005; cat "), "CVE"),
    "benchmark": (lambda client: benchmark.step(client, "cold"), rewritten(Node, "echo 1 >", "echo 2 >"), "timed step"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FAULTS)
def test_a_check_finds_its_fault(client, monkeypatch, name):
    check, fault, cause = FAULTS[name]
    fault(monkeypatch)
    finding = run_check(name, lambda: check(client))
    assert finding.status == "failed" and cause in finding.detail


@pytest.mark.slow
def test_a_checkpoint_that_captures_nothing_is_found(client, monkeypatch):
    monkeypatch.setattr(Sandbox, "checkpoint", lambda box: client.node(box.node))
    assert "in a fork of a checkpoint" in run_check("checkpoint", lambda: verbs.checkpoint(client)).detail


@pytest.mark.slow
@pytest.mark.waits
def test_a_fork_whose_clock_ran_while_its_node_was_idle_is_found(client, monkeypatch):
    """The node's first fork comes from a VM that ran on, as a paused one's clock may. Its date is wrong too."""
    warm, expand, running = Node.warm, Node.expand, []

    def run_on(node):
        running.extend(node.branch())
        warm(node)

    def fork(node, commands, **options):
        if running:
            [child] = expand(node, ["true"])
            with running.pop() as box:
                child.observation = box.run(f"date -s '-1 hour' > /dev/null; {commands[0]}")
            return [child]
        return expand(node, commands, **options)

    monkeypatch.setattr(Node, "warm", run_on)
    monkeypatch.setattr(Node, "expand", fork)
    monkeypatch.setattr(clocks, "_MIN_IDLE", 10)
    node = clocks.Clocks(client)
    for check, cause in ((node.wall, "off by -3"), (node.monotonic, "had run for"), (node.timers, "had run for")):
        finding = run_check("clock", check)
        assert finding.status == "failed" and cause in finding.detail


@pytest.mark.slow
def test_a_monitor_that_is_not_confined_is_found(client, monkeypatch):
    monkeypatch.setattr(isolation, "_SETTLING_SECONDS", 0)
    with subprocess.Popen(["sh", "-c", "read -r _", "-machine", "-netdev"], stdin=subprocess.PIPE) as free:
        monkeypatch.setattr(isolation, "process_tree", lambda _: [free.pid])
        finding = run_check("confinement", lambda: isolation.confinement(client, set()))
        joined = run_check("network", lambda: isolation.network(client))
    assert finding.status == "failed"
    assert all(each in finding.detail for each in ("another user", "network namespace", "memory cgroup"))
    assert (joined.status == "failed") == (len(Path("/proc/net/route").read_text().splitlines()) > 1)


@pytest.mark.parametrize(
    ("kernel", "options", "huge_pages", "warned"),
    [("6.1", "rw", "Y", 1), ("6.1", "rw,favordynmods", "Y", 0), ("6.1", "rw", "never", 0), ("6.12", "rw", "Y", 0)],
)
def test_a_kernel_that_creates_vms_slowly_is_named(tmp_path, kernel, options, huge_pages, warned):
    files = {
        "proc/mounts": f"cgroup2 /sys/fs/cgroup cgroup2 {options} 0 0",
        "sys/module/kvm/parameters/nx_huge_pages": huge_pages,
    }
    for name, line in files.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(line + "\n")
    assert len(list(vm_creation(kernel, tmp_path))) == warned
