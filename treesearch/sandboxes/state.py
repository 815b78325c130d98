"""What is known of a sandbox only while it has a VM."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Self

from pydantic import BaseModel, Field, ValidationError

from treesearch.errors import Conflict, GuestDied
from treesearch.lineage.nodes import NewNode
from treesearch.models.actions import Action, ActionOptions, Observation
from treesearch.models.fields import Count, Finite
from treesearch.sandboxes.history import History
from treesearch.worker import Capture

_SAMPLES_REMEMBERED = 100
_KEYS_REMEMBERED = 16
RECLAIM_EVERY = 60.0
"""Seconds. A sandbox with a shorter life is never asked for its memory, unless it is frozen."""


class _Told(BaseModel):
    """A guest can say anything, so its reply is checked like a request."""

    @classmethod
    def of(cls, reply: Any) -> Self:
        try:
            return cls.model_validate(reply)
        except ValidationError as error:
            raise GuestDied("envd's reply is malformed") from error


class Defaults(_Told):
    env: dict[str, str]
    cwd: str | None
    user: str | int | None


class Sample(_Told):
    taken: Finite = Field(default_factory=time.time)
    uptime: Finite
    cpu_seconds: Finite
    memory_total: Count
    memory_used: Count
    memory_cached: Count
    disk_total: Count
    disk_used: Count


@dataclass
class RunningSandbox:
    """A running sandbox, and what it has done since the node that it stands on."""

    vm: str
    idle_after: float | None
    history: History = field(default_factory=History)
    keyed: deque[tuple[Action, Observation]] = field(default_factory=lambda: deque(maxlen=_KEYS_REMEMBERED))
    captures: list[Capture] = field(default_factory=list)
    """Stored but not recorded, because a commit failed. The VM stands on them, so its next node takes them over."""
    users: int = 0
    used: float = field(default_factory=time.monotonic)
    reclaimed: float = field(default_factory=time.monotonic)
    frozen: bool = False
    """Stopped where it is, so that it uses no CPU."""
    samples: deque[Sample] = field(default_factory=lambda: deque(maxlen=_SAMPLES_REMEMBERED))

    @property
    def idle(self) -> bool:
        return self.idle_after is not None and not self.users and time.monotonic() - self.used >= self.idle_after

    @property
    def due_for_reclaim(self) -> bool:
        """Never during a request, which the balloon would slow. An idle one is asked as it is frozen."""
        return not (self.users or self.idle or self.frozen) and time.monotonic() - self.reclaimed >= RECLAIM_EVERY

    @contextmanager
    def using(self) -> Iterator[Self]:
        self.users += 1
        try:
            yield self
        finally:
            self.users, self.used = self.users - 1, time.monotonic()

    def earlier(self, retry: Action) -> Observation | None:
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
