"""schemathesis sends the native API all that its description allows, and much that it does not."""

import subprocess
import sys
from pathlib import Path

import pytest

# A pull or a build would reach for whichever registry the generated text happens to name. The rest take minutes.
LEFT_OUT = "^/v1/templates/(pull|build)$|/(events|image|archive)$"


@pytest.mark.slow
def test_no_request_gets_a_server_error(server, tmp_path):
    client = server.start(max_vms=8, max_forks=2, queue_seconds=1)
    tree = client.tree()
    [node] = tree.root.update(pinned=True).expand(["true"])
    ids = {"nodes": node.update(pinned=True).id, "trees": tree.id, "sandboxes": node.branch()[0].id}
    for kind, real in {**ids, "(?!nodes|trees|sandboxes)": "unknown"}.items():
        (tmp_path / "schemathesis.toml").write_text(f'[parameters]\n"path.id" = "{real}"\n')
        command = [Path(sys.executable).with_name("schemathesis"), "run", f"{client.url}/openapi.json"]
        command += ["--header", f"X-API-Key: {client.api_key}", "--checks", "not_a_server_error"]
        command += [
            "--include-path-regex",
            f"^/v1/{kind}",
            "--exclude-path-regex",
            LEFT_OUT,
        ]
        command += ["--phases", "fuzzing", "--max-examples", "15", "--seed", "1", "--request-timeout", "300"]
        ran = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert ran.returncode == 0, ran.stdout[-6000:] + ran.stderr[-2000:]
