"""What is known of a sandbox only while it has a VM."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Self

from treesearch.errors import Conflict
from treesearch.guest.client import GuestClient, GuestHealth
from treesearch.lineage.nodes import NewNode
from treesearch.models.actions import Action, ActionOptions, Observation
from treesearch.sandboxes.history import History
from treesearch.worker import Capture

_SAMPLES_REMEMBERED = 100
_KEYS_REMEMBERED = 16


@dataclass
class SandboxVm:
    """A sandbox's VM, and what it has done since the sandbox's current node."""

    guest: GuestClient
    idle_after: float | None
    history: History = field(default_factory=History)
    keyed: deque[tuple[Action, Observation]] = field(default_factory=lambda: deque(maxlen=_KEYS_REMEMBERED))
    """The latest actions that had an idempotency key."""
    captures: list[Capture] = field(default_factory=list)
    """Stored but not recorded, because a commit failed. Later captures build on them, so the next node takes them."""
    requests: int = 0
    used: float = field(default_factory=time.monotonic)
    reclaimed: float = field(default_factory=time.monotonic)
    samples: deque[tuple[float, GuestHealth]] = field(default_factory=lambda: deque(maxlen=_SAMPLES_REMEMBERED))

    @property
    def id(self) -> str:
        return self.guest.vm

    @property
    def idle(self) -> bool:
        return self.idle_after is not None and not self.requests and time.monotonic() - self.used >= self.idle_after

    @contextmanager
    def serving(self) -> Iterator[Self]:
        self.requests += 1
        try:
            yield self
        finally:
            self.requests, self.used = self.requests - 1, time.monotonic()

    def earlier_result(self, retry: Action) -> Observation | None:
        """What this VM answered when it ran the action of that key."""
        for action, observation in self.keyed:
            if action.key == retry.key:
                if action.payload() != retry.payload():
                    raise Conflict(f"key {retry.key!r} already names another action in this sandbox; use a new key")
                return observation
        return None

    def as_node(self) -> NewNode:
        whole = Capture.merged(self.captures)
        action, observation = self.history.sealed()
        return NewNode(whole.manifest, whole.blobs, whole.size, whole.timings, action, observation, ActionOptions())
