"""The real `harbor` command, in an environment of its own because it needs Python 3.12."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from vmm.bootimage.cache import cache_dir

CHECKOUT = Path(__file__).parents[3]
HARBOR = "harbor==0.26.0"
TASK = {
    "instruction.md": "Double the number in /app/number.",
    "task.toml": '[agent]\ntimeout_sec = 600\n[verifier]\ntimeout_sec = 600\n[environment.env]\nFACTOR = "2"\n',
    "environment/Dockerfile": "FROM base\nWORKDIR /app\nCOPY number .\n",
    "environment/number": "21\n",
    "solution/solve.sh": "#!/bin/bash\necho $(( $(cat number) * FACTOR )) > number\n",
    "tests/test.sh": "#!/bin/bash\ncat number\ngrep -c ^42$ number > /logs/verifier/reward.txt\n",
}


@pytest.fixture(scope="module")
def harbor():
    home = cache_dir() / f"test-{HARBOR}"
    uv = shutil.which("uv", path=f"{CHECKOUT / '.tools/bin'}{os.pathsep}{os.environ['PATH']}")
    if not (home / "done").exists():
        shutil.rmtree(home, ignore_errors=True)
        python = sys.executable if sys.version_info >= (3, 12) else "3.12"
        if python == "3.12" and shutil.which("micromamba"):
            subprocess.run(
                ["micromamba", "create", "-qyp", home / "python", "-c", "conda-forge", "python=3.12"], check=True
            )
            python = home / "python/bin/python"
        subprocess.run([uv, "venv", "-q", "--no-project", "--python", python, home / "venv"], check=True)
        (home / "done").touch()
    # Harbor brings the rest of what the SDK imports.
    subprocess.run(
        [uv, "pip", "install", "-q", "--python", home / "venv/bin/python", HARBOR, "webencodings"], check=True
    )
    return home / "venv/bin/harbor"


@pytest.mark.slow
def test_harbor_runs_a_task(harbor, client, tmp_path):
    for name, text in TASK.items():
        (tmp_path / "task" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "task" / name).write_text(text)
    environment = {
        "PATH": os.environ["PATH"],
        "HOME": str(tmp_path),
        "PYTHONPATH": str(CHECKOUT),
        "TREESEARCH_URL": client.url,
        "TREESEARCH_API_KEY": client.api_key,
        "HARBOR_TELEMETRY": "off",
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    }

    def trial(job, *options):
        command = [harbor, "run", "--path", "task", "--job-name", job, *options]
        command += ["--env", "treesearch.adapters.harbor:TreesearchEnvironment"]
        subprocess.run(command, cwd=tmp_path, env=environment, check=True)
        [result] = (tmp_path / "jobs" / job).glob("*/result.json")
        return json.loads(result.read_text()), result.parent

    before = {tree.id for tree in client.trees()}
    solved, folder = trial("solved", "--agent", "oracle", "--ek", "offline=true", "--no-delete")
    assert solved["exception_info"] is None and solved["verifier_result"]["rewards"] == {"reward": 1}
    assert (folder / "verifier/test-stdout.txt").read_text() == "42\n"
    [kept] = [client.get_tree(tree.id) for tree in client.trees() if tree.id not in before]
    assert kept.root.children()[0].read("/app/number") == b"42\n"

    idle, _ = trial("idle", "--agent", "nop", "--ek", "offline=true")
    assert idle["verifier_result"]["rewards"] == {"reward": 0}
    online, _ = trial("online", "--agent", "nop")
    assert online["verifier_result"] is None and "offline=true" in online["exception_info"]["exception_message"]
    assert {tree.id for tree in client.trees()} == before | {kept.id}
