"""The package as pip installs it: with its declared dependencies alone, far from the checkout."""

import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.scripted import block, scripted_model

pytestmark = pytest.mark.slow

CHECKOUT = Path(__file__).parents[1]
PACKAGES = "api", "treesearch", "vmm", "storage", "envd"
TRAINER = """
import sys, httpx, treesearch
with treesearch.local("data") as client:
    tree = client.get_tree(client.trees()[0].name)
    tree.export("html", "tree.html")
    pages = [httpx.get(client.url + path, trust_env=False).status_code for path in ("/", "/docs")]
    print(treesearch.__file__.startswith(sys.prefix), tree.best_reward, *pages)
"""


def uv(*arguments, **env):
    subprocess.run([CHECKOUT / ".tools/bin/uv", "--quiet", *arguments], cwd=CHECKOUT, env=os.environ | env, check=True)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Made from the source archive, so that it is whole too."""
    folder = tmp_path_factory.mktemp("dist")
    uv("build", "--out-dir", folder)
    return next(folder.glob("*.whl"))


def test_it_holds_every_file_of_the_packages_and_nothing_else(wheel):
    files = (path for package in PACKAGES for path in (CHECKOUT / package).rglob("*") if path.is_file())
    expected = {str(path.relative_to(CHECKOUT)) for path in files if path.parent.name != "__pycache__"}
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected


def test_a_wheel_or_a_git_url_works_beside_modules_named_like_ours(wheel, tmp_path):
    venv, folder = tmp_path / "venv", tmp_path / "work"
    only_dependencies = "--frozen", "--no-dev", "--no-install-project"
    uv("sync", *only_dependencies, "--python", sys.executable, UV_PROJECT_ENVIRONMENT=str(venv), VIRTUAL_ENV="")
    uv("pip", "install", "--no-deps", "--python", venv, wheel)
    folder.mkdir()
    for name in ("api", "vmm", "storage", "envd"):
        (folder / f"{name}.py").write_text("raise SystemExit('this module is the trainer\\'s')")
    (folder / "add.py").write_text("def add(a, b):\n    return a - b\n")
    (folder / "add.jsonl").write_text("\n".join(json.dumps([[a, 3], a + 3]) for a in (1, 5)))

    def run(program, *arguments):
        env = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}  # Or each process compiles every library again.
        env |= {"PYTHONPATH": str(folder), "TREESEARCH_URL": ""}
        return subprocess.check_output([venv / "bin" / program, *arguments], cwd=folder, env=env, text=True)

    assert "Repaired" in run("treesearch", "demo", "--program", "add.py", "--cases", "add.jsonl", "--data-dir", "data")
    assert run("python", "-c", TRAINER).split() == ["True", "1.0", "200", "200"]
    assert "a + b" in (folder / "tree.html").read_text()

    uv("pip", "install", "--no-deps", "--reinstall", "--python", venv, f"git+{CHECKOUT.as_uri()}")
    with scripted_model() as model:
        model.say(block("echo 3 > failures.txt; echo /cart > busiest.txt"))
        task = CHECKOUT / "examples/tasks/log-summary"
        assert "reward 1" in run("treesearch", "search", task, *model.flags, "--data-dir", "data")
    assert "Look after a server" in run("python", "-m", "treesearch", "--help")
