import os
import signal
import sys

import pytest

import treesearch
from tests import scheduling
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
# A shell's background job ignores Ctrl-C, and so would the programs that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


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


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the compiled tests even under PYTHONDONTWRITEBYTECODE, since some tests start pytest again."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "dont_write_bytecode", False)
        return (yield)


def pytest_collection_modifyitems(config, items):
    if hasattr(config, "workerinput"):
        scheduling.arrange(items)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    return scheduling.Scheduler(config, log) if config.getoption("dist") == "loadgroup" else None
