"""E2B's SDKs have no calls for these routes, so the tests use plain HTTP."""

import os

import httpx
import pytest


@pytest.fixture
def admin(client):
    with httpx.Client(base_url=client.url, headers={"X-Admin-Token": client.api_key}, timeout=120) as admin:
        yield admin


def test_a_node_reports_what_runs_on_it(admin, client):
    [before] = admin.get("/nodes").json()
    with client.start():
        node = admin.get(f"/nodes/{before['id']}").json()
    assert (node["status"], node["version"]) == ("ready", client.server()["version"])
    assert node["sandboxCount"] == before["sandboxCount"] + 1
    metrics, [disk] = node["metrics"], node["metrics"]["disks"]
    assert metrics["allocatedCPU"] == before["metrics"]["allocatedCPU"] + 1
    assert metrics["allocatedMemoryBytes"] == before["metrics"]["allocatedMemoryBytes"] + (512 << 20)
    assert metrics["cpuCount"] == len(os.sched_getaffinity(0))
    assert 0 < metrics["memoryUsedBytes"] < metrics["memoryTotalBytes"] and 0 < disk["usedBytes"] < disk["totalBytes"]


def test_what_is_refused(admin):
    assert admin.get("/nodes", headers={"X-Admin-Token": "wrong"}).status_code == 401
    assert admin.get("/nodes/nope").status_code == 404
    for status, complaint in (("draining", "--ray"), ("unhealthy", "'ready'")):
        refused = admin.post("/nodes/local", json={"status": status})
        assert refused.status_code == 400 and complaint in refused.json()["message"]
