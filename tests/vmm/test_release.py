import os
from dataclasses import replace

import pytest

from tests.vmm.releases import serving
from vmm.machine import MachineError
from vmm.monitors.firecracker.release import fetch_firecracker


@pytest.fixture
def release(monkeypatch):
    names = "firecracker-v1.2.3-x86_64", "firecracker-v1.2.3-x86_64.debug", "jailer-v1.2.3-x86_64"
    with serving("1.2.3", {name: name for name in names}, monkeypatch) as (release, _):
        yield release


def test_both_programs_are_installed_and_fetched_only_once(release, tmp_path):
    said = []
    binary = fetch_firecracker(tmp_path, said.append, release)
    assert {path.name: path.read_text() for path in binary.parent.iterdir()} == {
        "firecracker": "firecracker-v1.2.3-x86_64",
        "jailer": "jailer-v1.2.3-x86_64",
    }
    assert os.access(binary, os.X_OK)
    assert fetch_firecracker(tmp_path, said.append, release) == binary
    assert said == ["Downloading Firecracker 1.2.3"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"sha256": "0" * 64}, "pinned checksum"),
        ({"version": "9.9.9"}, "404"),
        ({"base_url": "nowhere"}, "not be download"),
    ],
)
def test_a_bad_download_says_why_and_leaves_nothing(release, tmp_path, change, cause):
    with pytest.raises(MachineError, match=cause):
        fetch_firecracker(tmp_path, print, replace(release, **change))
    assert not list(tmp_path.iterdir())
