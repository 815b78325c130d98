import os

import pytest

import treesearch
from tests.servers import RUNTIME, Server
from tests.storage.helpers import ublk_obstacle

# A developer's own server and settings stay out of the tests. These few say how to build and run guests.
KEPT = "CACHE_DIR", "DEBIAN_MIRROR", "MONITOR", "ACCELERATOR", "DISK_TRANSPORT", "FIRECRACKER", "KERNEL"
KEPT += "RUNTIME", "RUNSC"
for name in [name for name in os.environ if name.startswith("TREESEARCH_")]:
    if name.removeprefix("TREESEARCH_") not in KEPT:
        del os.environ[name]
os.environ["TREESEARCH_URL"] = "http://127.0.0.1:1"
os.environ["DOCKER_CONFIG"] = os.devnull  # And so do their logins: no file is under this.


@pytest.fixture(scope="session")
def client():
    """One real server, for every test that neither stops it nor damages its data."""
    with treesearch.local() as client:
        yield client


@pytest.fixture
def tree(client):
    return client.tree()


@pytest.fixture
def server(tmp_path):
    """A server of the test's own, not yet started."""
    with Server(tmp_path / "data") as server:
        yield server


def pytest_runtest_setup(item):
    if item.get_closest_marker("ublk") and (obstacle := ublk_obstacle()):
        pytest.skip(obstacle)
    if (marker := item.get_closest_marker("vm_only")) and RUNTIME != "vm":
        pytest.skip(f"see the row {marker.args[0]!r} in docs/runtimes.md")


def pytest_collection_modifyitems(items):
    """The longest files go first, so that neither worker is left alone with one at the end."""
    items.sort(key=lambda item: item.path.name not in ("test_nested.py", "test_code.py", "test_kills.py"))
