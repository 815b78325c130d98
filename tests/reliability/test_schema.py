"""schemathesis sends both APIs all that their descriptions allow, and much that they do not."""

import json
import re
import subprocess
import sys
from copy import copy
from pathlib import Path

import httpx
import pytest
from fastapi.openapi.utils import get_openapi

from api.e2b import builds, sandboxes, templates

pytestmark = pytest.mark.slow

# Each would reach for whichever registry the generated text happens to name.
REACHING_OUT = r"^/v1/templates/(pull|build)$|^/v2/templates/[^/]+/builds/"
# With a real id each sends hundreds of megabytes, so they get none.
EXPORTS = "/(image|archive)$"


def fuzz(client, folder, description, paths, real_id=None):
    pinned = {"query.wait": 0} | ({"path.id": real_id} if real_id else {})
    lines = ["[parameters]", *(f'"{name}" = {json.dumps(value)}' for name, value in pinned.items())]
    (folder / "schemathesis.toml").write_text("\n".join(lines))
    command = [Path(sys.executable).with_name("schemathesis"), "run", description, "--url", client.url]
    command += ["--header", f"X-API-Key: {client.api_key}", "--checks", "not_a_server_error"]
    command += ["--include-path-regex", paths]
    command += ["--exclude-path-regex", f"{REACHING_OUT}|{EXPORTS}" if real_id else REACHING_OUT]
    command += ["--phases", "fuzzing", "--max-examples", "15", "--seed", "1", "--request-timeout", "300"]
    ran = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout[-6000:] + ran.stderr[-2000:]


def succeeded(client):
    """The routes that have answered with a 2xx, which shows that requests got past the checks on them."""
    scraped = httpx.get(f"{client.url}/metrics", headers={"X-API-Key": client.api_key}).text
    return set(re.findall(r'route="([^"]+)",status="2', scraped))


def test_no_native_request_gets_a_server_error(server, tmp_path):
    client = server.start(max_vms=8, max_forks=2, queue_seconds=1)
    tree, description = client.tree(), f"{client.url}/openapi.json"
    [node] = tree.root.update(pinned=True).expand(["true"])
    ids = {"nodes": node.update(pinned=True).id, "trees": tree.id, "sandboxes": node.branch()[0].id}
    for kind, real in ids.items():
        fuzz(client, tmp_path, description, f"^/v1/{kind}", real)
    fuzz(client, tmp_path, description, f"^/v1/(?!{'|'.join(ids)})|{EXPORTS}")
    assert succeeded(client) >= {"/v1/nodes/{id}/backup", "/v1/trees/{id}/events", "/v1/sandboxes/{id}/run"}


def test_no_request_to_e2bs_control_routes_gets_a_server_error(server, tmp_path):
    routes = [copy(route) for module in (sandboxes, builds, templates) for route in module.router.routes]
    for route in routes:
        route.include_in_schema = not route.path.startswith(("/volumes", "/secrets"))  # These only say no.
    described = get_openapi(title="E2B", version="1", routes=routes)
    for path in (operations for path, operations in described["paths"].items() if "{_}" in path):
        path["parameters"] = [{"name": "_", "in": "path", "required": True, "schema": {"type": "string"}}]
    for model in described["components"]["schemas"].values():
        for rebooting in ("cpuCount", "memoryMB", "memory"):  # A boot takes seconds.
            model.get("properties", {}).pop(rebooting, None)
    (description := tmp_path / "e2b.json").write_text(json.dumps(described))

    client = server.start(max_vms=3, queue_seconds=1)
    fuzz(client, tmp_path, description, "^/", client.start().id)
    assert succeeded(client) >= {"/sandboxes/{id}/snapshots", "/sandboxes/{id}/pause", "/v3/templates"}
