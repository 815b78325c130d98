"""A sandbox's states, the changes that are allowed between them, its VM and its lock.

Locks are taken in this order, and no one waits for a lock while holding a later one or another of the same rank:

1. the lock of a request's idempotency key;
2. the lock of one sandbox;
3. a slot in the queue for VMs;
4. the locks of the layers below, such as the collector's. Those layers cannot reach a sandbox's lock.

A sandbox that waits for a slot holds none. The one that makes room for it does so in a task of its own.
"""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Self

import anyio

from treesearch.guest.client import GuestClient, GuestHealth
from treesearch.lineage.nodes import NewNode
from treesearch.lineage.sandboxes import SandboxRow, SandboxTable
from treesearch.models.actions import ActionOptions
from treesearch.sandboxes.history import History
from treesearch.vm_queue import Ticket
from treesearch.worker import Capture

_SAMPLES_REMEMBERED = 100


class State(Enum):
    STARTING = auto()
    """It has no row and no VM yet."""
    RUNNING = auto()
    FROZEN = auto()
    """It is idle, so its VM is stopped and uses no CPU. The row says `running`."""
    SWAPPED = auto()
    """Other work needed its slot, so its VM was captured and ended. That makes no node, and the row says `running`."""
    EVICTED = auto()
    """The server saved it as a node and ended its VM. Its owner need never notice, and its time to live runs on."""
    PAUSED = auto()
    """Its owner, its timeout or the loss of its VM left it at a node. Its retention runs."""
    DELETED = auto()

    @property
    def columns(self) -> dict[str, object]:
        """How a row stores it."""
        return {"state": "running" if self in _WITH_VM else "paused", "evicted": self is State.EVICTED}


_WITH_VM = State.RUNNING, State.FROZEN, State.SWAPPED
TRANSITIONS = {
    State.STARTING: {State.RUNNING, State.DELETED},
    State.RUNNING: {*_WITH_VM, State.EVICTED, State.PAUSED, State.DELETED},  # A rollback replaces its VM.
    State.FROZEN: {State.RUNNING, State.SWAPPED, State.EVICTED, State.PAUSED, State.DELETED},
    State.SWAPPED: {State.RUNNING, State.EVICTED, State.PAUSED, State.DELETED},
    State.EVICTED: {State.RUNNING, State.PAUSED, State.DELETED},
    State.PAUSED: {State.RUNNING, State.DELETED},
    State.DELETED: set(),
}


@dataclass
class SandboxVm:
    """A sandbox's VM, and what it has done since the sandbox's current node."""

    guest: GuestClient
    idle_after: float | None
    ticket: Ticket | None = None
    """Its slot. Without one its guest has ended: it was swapped out, or found dead."""
    history: History = field(default_factory=History)
    captures: list[Capture] = field(default_factory=list)
    """Those of swaps and of failed commits. Later captures build on them, so the next node takes them."""
    requests: int = 0
    used: float = field(default_factory=time.monotonic)
    reclaimed: float = field(default_factory=time.monotonic)
    swapped: float = 0
    swaps: int = 0
    """Since its last request."""
    samples: deque[tuple[float, GuestHealth]] = field(default_factory=lambda: deque(maxlen=_SAMPLES_REMEMBERED))

    @property
    def id(self) -> str:
        return self.guest.vm

    @property
    def idle(self) -> bool:
        return self.idle_after is not None and not self.requests and time.monotonic() - self.used >= self.idle_after

    @contextmanager
    def serving(self, is_use: bool = True) -> Iterator[Self]:
        self.requests += 1
        try:
            yield self
        finally:
            self.requests -= 1
            if is_use:
                self.used = time.monotonic()

    def as_node(self) -> NewNode:
        whole = Capture.merged(self.captures)
        action, observation = self.history.sealed()
        return NewNode(whole.manifest, whole.blobs, whole.size, whole.timings, action, observation, ActionOptions())


class Sandbox:
    """The server's one object for a sandbox. It has a `vm` exactly while it is running, frozen or swapped."""

    def __init__(self, id: str, state: State, table: SandboxTable) -> None:
        self.id, self.state, self._table = id, state, table
        self.vm: SandboxVm | None = None
        self.lock = anyio.Lock(fast_acquire=True)  # asyncio's cannot be tried without waiting.

    @property
    def row(self) -> SandboxRow:
        return self._table.get(self.id)

    @contextmanager
    def entering(self, state: State, vm: SandboxVm | None = None) -> Iterator[None]:
        """The only way to change `state` and `vm`. The block does the work, and if it fails both stay as they were."""
        if state not in TRANSITIONS[self.state] or (state in _WITH_VM) != (vm is not None) or not self.lock.locked():
            raise RuntimeError(f"sandbox {self.id} may not go from {self.state.name} to {state.name} in this way")
        yield
        self.state, self.vm = state, vm
