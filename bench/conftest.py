from pathlib import Path

import pytest

from tests.conftest import client, server, tree  # noqa: F401


@pytest.fixture(scope="session")
def results():
    return Path(__file__).with_name("results")


def pytest_collection_modifyitems(items):
    """The real steps come first."""
    items.sort(key=lambda item: item.path.name != "test_fork.py")


def pytest_terminal_summary(terminalreporter, config):
    """Most figures here are not times of one call, so they travel as `extra_info`, which would go unprinted."""
    for benchmark in config._benchmarksession.benchmarks:
        if benchmark.extra_info and "test_scenario" not in benchmark.name:
            terminalreporter.write_line(f"{benchmark.name}: {benchmark.extra_info}")
