"""The same tests again, on servers whose default runtime is gVisor.

To run any file that way: `TREESEARCH_RUNTIME=gvisor pytest FILE`. A test that cannot apply there has the marker
`vm_only`, which names its row in the table of docs/runtimes.md.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from vmm.bootimage import cache_dir
from vmm.gvisor import runsc
from vmm.process import tethered

TESTS = Path(__file__).parent
CONFORMANCE = ["treesearch/test_conformance.py", "treesearch/test_worker_contract.py"]
POLICIES = "vmm/test_network.py::test_policies_hold_for_cold_hot_and_sibling_guests"
SERVICE = [
    *(f"treesearch/test_{name}.py" for name in ("expand", "sandbox_verbs", "actions", "agents", "diff")),
    *(f"treesearch/test_{name}.py" for name in ("grading", "grading_damage", "grading_hidden", "grading_ports")),
    *(f"envd/test_{name}.py" for name in ("commands", "background", "files")),
    "api/test_processes.py",
    "api/test_cli_sandboxes.py",
]


@pytest.mark.timeout(2700)
@pytest.mark.parametrize(
    ("files", "selection"),
    [
        pytest.param(CONFORMANCE, "not slow", id="conformance"),
        pytest.param(SERVICE, "not slow", id="verbs, actions, grading, diffs and terminals", marks=pytest.mark.slow),
        pytest.param([POLICIES], "not slow", id="network", marks=pytest.mark.slow),
        pytest.param([*CONFORMANCE, "reliability/test_kills.py"], "slow", id="kills", marks=pytest.mark.slow),
    ],
)
def test_the_same_tests_pass(files, selection, tmp_path):
    runsc.find(cache_dir(), None, print)  # The tests of networks have no way to Debian.
    command = [sys.executable, "-m", "pytest", "-m", selection, "-p", "no:cacheprovider", f"--basetemp={tmp_path}/run"]
    env = os.environ | {"TREESEARCH_RUNTIME": "gvisor"}
    ran = subprocess.run(tethered([*command, *files]), cwd=TESTS, env=env, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout + ran.stderr


def test_each_exclusion_names_a_row_of_the_table():
    rows = re.findall(r"(?m)^\| (.*?) \|", (TESTS.parent / "docs" / "runtimes.md").read_text())
    named = {row for file in TESTS.rglob("*.py") for row in re.findall(r'mark\.vm_only\("(.*?)"\)', file.read_text())}
    assert named and named <= set(rows)
