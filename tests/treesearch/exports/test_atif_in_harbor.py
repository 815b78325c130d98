import subprocess

import pytest

from tests.treesearch.builds.test_harbor import harbor  # noqa: F401

VALIDATE = """
import sys
from harbor.models.trajectories import Trajectory
print(*sorted(len(Trajectory.model_validate_json(line).steps) for line in sys.stdin))
"""


@pytest.mark.slow
def test_harbor_accepts_the_trajectories(harbor, search, tmp_path):  # noqa: F811
    [box] = search.a1.branch()
    box.run("touch /changed")
    box.checkpoint()
    box.close()
    search.tree.export("atif", file := tmp_path / "paths.jsonl")
    command, environment = [harbor.with_name("python"), "-c", VALIDATE], {"HOME": tmp_path, "HARBOR_TELEMETRY": "off"}
    checked = subprocess.run(command, input=file.read_text(), env=environment, capture_output=True, text=True)
    assert checked.stdout.split() == ["2", "3", "3", "4"], checked.stderr
