"""Visits in flight, for virtual loss."""

import time
from collections import Counter

from treesearch.errors import Busy
from treesearch.lineage.database import new_id

_MAX_LEASES = 100_000


class LeaseTable:
    """Each counts one pending visit on every node of a path, until it ends or expires.

    They live in memory alone: after a restart no visit is in flight, and a late backup still counts once by its key.
    """

    def __init__(self) -> None:
        self._leases: dict[tuple[str, str], tuple[float, list[str]]] = {}
        """By project and id."""
        self._open: Counter[str] = Counter()
        self._pending: Counter[str] = Counter()
        self._next_expiry = float("inf")

    def take(self, project: str, path: list[str], seconds: float) -> str:
        self._expire()
        if self._open[project] >= _MAX_LEASES:
            raise Busy(f"{_MAX_LEASES} leases are open; back them up, end them or let them expire")
        expiry = time.monotonic() + seconds
        self._leases[project, (lease := new_id())] = expiry, path
        self._open[project] += 1
        self._pending.update(path)
        self._next_expiry = min(self._next_expiry, expiry)
        return lease

    def end(self, project: str, lease: str) -> None:
        _, path = self._leases.pop((project, lease), (0, []))
        self._open[project] -= bool(path)
        for node in path:
            self._pending[node] -= 1
            if not self._pending[node]:
                del self._pending[node]

    def pending(self, node: str) -> int:
        self._expire()
        return self._pending[node]

    def _expire(self) -> None:
        now = time.monotonic()
        if now >= self._next_expiry:
            for lease in [lease for lease, (expiry, _) in self._leases.items() if expiry <= now]:
                self.end(*lease)
            self._next_expiry = min((expiry for expiry, _ in self._leases.values()), default=float("inf"))
