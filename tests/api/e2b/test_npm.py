"""E2B's JavaScript SDK, unmodified, against a real server."""

import shutil
import subprocess
from pathlib import Path

import pytest

from vmm.bootimage.cache import cache_dir, cached

PACKAGE = "e2b@2.52.0"  # Later releases need Node 22.


def install(folder):
    folder.mkdir()
    subprocess.run(["npm", "install", "--ignore-scripts", "--no-audit", "--prefix", folder, PACKAGE], check=True)


@pytest.mark.slow
def test_every_public_method(tmp_path):
    (tmp_path / "node_modules").symlink_to(cached(cache_dir(), "npm", PACKAGE, install, print) / "node_modules")
    script = shutil.copy(Path(__file__).with_name("npm.test.mjs"), tmp_path)
    ran = subprocess.run(["node", "--test-reporter=tap", script], cwd=tmp_path, capture_output=True, text=True)
    assert (ran.returncode, "# pass 7\n" in ran.stdout) == (0, True), ran.stdout + ran.stderr
