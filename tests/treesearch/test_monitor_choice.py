"""The choice of a monitor, as real servers and commands make it. tests/vmm/test_probe.py has its rules."""

import ctypes
import json
import os
import select
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

import treesearch
from tests.servers import COMMAND, cli
from treesearch.lineage import Lineage
from treesearch.settings import Settings
from treesearch.worker.bootstrap import preview_choice
from vmm.monitors.qemu import Qemu
from vmm.probe import candidates
from vmm.probe.candidates import Candidate
from vmm.probe.choice import StoredSnapshots

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="it mounts, in a namespace of its own")
IN_OPEN = 0x20

# As the first release wrote it.
FIRECRACKER = {
    "monitor": "firecracker",
    "version": "1.12.1",
    "accelerator": "kvm",
    "architecture": "x86_64",
    "cpu": "AMD EPYC (family 25, model 1)",
    "tsc_khz": 2450000,
}


def edit(data_dir, sql, *parameters):
    with closing(sqlite3.connect(data_dir / "lineage.db")) as db, db:
        db.execute(sql, parameters)


def pass_off_as_firecrackers(data_dir):
    for table in ("templates", "node_payloads"):
        change = "manifest = json_set(manifest, '$.signature', json(?))"
        edit(data_dir, f"update {table} set {change} where json_valid(manifest)", json.dumps(FIRECRACKER))
    edit(data_dir, "update templates set version = 'for firecracker'")


def counts(data_dir):
    with closing(Lineage(data_dir / "lineage.db")) as lineage:
        return {compatibility.monitor: count for compatibility, count in lineage.stored_snapshots().compatibilities}


def test_a_directory_made_on_firecracker_stops_rather_than_fall_back(tmp_path, capfd):
    with treesearch.local(tmp_path, monitor="qemu", accelerator="emulated") as client:
        assert counts(tmp_path) == {}, "base is made again for any monitor"
        client.tree("kept").root.as_template("mine")
        client.tree("damaged")
    edit(tmp_path, "update node_payloads set manifest = '{' where seq = (select max(seq) from nodes)")
    assert counts(tmp_path) == {"qemu": 2}
    pass_off_as_firecrackers(tmp_path)

    broken = {"monitor": "auto", "accelerator": "auto", "firecracker": tmp_path / "missing"}
    refusal = r"made with Firecracker.*Cannot run Firecracker here: \S+missing.*--monitor qemu"
    with pytest.raises(treesearch.TreesearchError, match=refusal), treesearch.local(tmp_path, **broken):
        pass
    assert counts(tmp_path) == {"firecracker": 2}

    with treesearch.local(tmp_path, monitor="qemu", accelerator="emulated") as client:
        assert "2 of the 2 stored trees and templates will not restore" in capfd.readouterr().err
        assert client.tree().root.expand(["echo new"])[0].observation.stdout == "new\n"
    assert counts(tmp_path) == {"firecracker": 2, "qemu": 1}


@pytest.mark.slow
def test_a_clusters_hosts_keep_to_what_its_trees_need():
    from tests.cluster.harness import ClusterHarness  # Slow to import, where this file runs in the emulated host.

    with ClusterHarness() as harness:
        harness.add("first", monitor="qemu", accelerator="emulated")
        harness.start(monitor="auto", accelerator="auto").tree()
        assert harness.host("first").status.accelerator == "tcg"
        pass_off_as_firecrackers(harness.server.data_dir)
        harness.add("late", firecracker="/nowhere")
        assert "made with Firecracker" in harness.await_state("late", "down").problem
        harness.add("torn", monitor="firecracker", accelerator="emulated")
        assert "Firecracker runs only on KVM" in harness.await_state("torn", "down").problem


def test_firecracker_cannot_be_emulated():
    done = cli("serve", "--monitor", "firecracker", env={"TREESEARCH_ACCELERATOR": "Emulated"})
    assert done.returncode == 1 and "Firecracker runs only on KVM; set monitor to qemu" in done.stderr


@as_root
@pytest.mark.skipif(not os.path.exists("/dev/kvm"), reason="there is none to open")
def test_emulation_never_opens_kvm(tmp_path):
    """`doctor` chooses, probes the confinement, starts a server and forks."""
    (watched := tmp_path / "kvm").touch()
    libc = ctypes.CDLL(None)

    def opens_kvm(*arguments):
        with open(libc.inotify_init(), "rb", 0) as events:
            assert libc.inotify_add_watch(events.fileno(), bytes(watched), IN_OPEN) > 0
            script = ["unshare", "--mount", "sh", "-c", 'mount --bind "$0" /dev/kvm && exec "$@"', watched]
            done = subprocess.run([*script, COMMAND, *arguments, "--monitor", "auto"], capture_output=True)
            return done.returncode, bool(select.select([events], [], [], 0)[0])

    assert opens_kvm("doctor", "--data-dir", tmp_path, "--accelerator", "emulated") == (0, False)
    (impostor := tmp_path / "firecracker").write_text("#!/bin/sh\necho Firecracker v1.12.1\n")
    impostor.chmod(0o755)
    assert opens_kvm("setup", "--accelerator", "kvm", "--firecracker", impostor) == (1, True)


@as_root
@pytest.mark.slow
@pytest.mark.conformance
@pytest.mark.skipif(os.environ.get("TREESEARCH_MONITOR") != "firecracker", reason="it needs a KVM that works")
async def test_auto_falls_back_where_fuse_is_refused_though_firecracker_has_passed_elsewhere(tmp_path, monkeypatch):
    # The host may itself be emulated. With this limit, a trial that an earlier server has passed counts too.
    monkeypatch.setattr(candidates, "QUICK_BOOT", candidates.SLOW_BOOT)
    settings, said = Settings(monitor="auto", accelerator="auto"), []

    async def chosen(folder, stored=None):
        said.clear()
        choice = await preview_choice(settings, said.append, stored, tmp_path / folder)
        print(said, choice.reason)
        return choice

    assert (await chosen("one")).candidate is Candidate.FIRECRACKER

    # Without the right to mount, libfuse turns to fusermount3, as it does for an ordinary user.
    (refusing := tmp_path / "fusermount3").write_text("#!/bin/sh\necho 'fusermount3: mount failed: no' >&2; exit 1\n")
    (python := tmp_path / "python").write_text(
        f"#!/bin/sh\nexec unshare --mount sh -c 'mount --bind {refusing} {shutil.which('fusermount3')} && "
        f"""exec setpriv --bounding-set -sys_admin {sys.executable} "$@"' sh "$@"\n"""
    )
    for program in (refusing, python):
        program.chmod(0o755)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "executable", str(python))
        choice = await chosen("two")
    assert choice.candidate is Candidate.QEMU_ON_KVM and "cannot mount FUSE" in choice.reason

    assert (await chosen("three")).candidate is Candidate.FIRECRACKER and not said, "no trial, and no grudge"
    emulated = Qemu("tcg").compatibility
    assert (await chosen("four", StoredSnapshots([(emulated, 1)], emulated))).candidate is Candidate.EMULATED
