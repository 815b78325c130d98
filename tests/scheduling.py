"""Which worker runs what. Two are kept busy, a file at a time, and a third runs only the tests that mostly wait."""

import pytest
from xdist.scheduler import LoadGroupScheduling

WAITING = "waiting"
FIRST = [
    WAITING,
    # The longest files, so that no worker is left alone with one at the end.
    "tests/vmm/test_nested.py",
    "tests/api/e2b/test_code.py",
    "tests/test_gvisor.py",
    "tests/cluster/test_cluster.py",
    "tests/reliability/test_kills.py",
    "tests/vmm/test_network.py",
    "tests/vmm/test_rootless_network.py",
]


def arrange(items):
    for item in items:
        item.add_marker(pytest.mark.xdist_group(_group(item)))
    places = {group: place for place, group in enumerate(FIRST)}
    items.sort(key=lambda item: places.get(_group(item), len(FIRST)))


def _group(item):
    return WAITING if item.get_closest_marker("waits") else item.nodeid.partition("::")[0]


class Scheduler(LoadGroupScheduling):
    def _reschedule(self, node):
        if self.numnodes > 2 and WAITING in self.assigned_work[node]:
            node.shutdown()  # Once it has run those. A third busy worker would only slow the others.
        elif self._pending_of(self.assigned_work[node]) < 2 or not self.workqueue:  # No file queues behind a long test.
            super()._reschedule(node)
