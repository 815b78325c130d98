"""The one queue for VMs. Whatever runs a guest holds a slot for it, on one host and in a cluster alike."""

import asyncio
import math
import time
from collections import Counter, OrderedDict, deque
from collections.abc import AsyncIterator, Callable, Hashable, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from itertools import islice

from storage.concurrency import Interruptible
from treesearch.errors import Busy

PATIENCE_SECONDS = 10.0
"""How long work that is under way counts as about to end."""
_RECHECK_SECONDS = 0.25
"""Nothing tells the queue that a host has joined, or that a quota was raised."""
_LANES_EXAMINED = 16


@dataclass(eq=False)
class Ticket:
    """A place in the queue, and then the slots that it was given."""

    project: str | None
    """None for the server's own work."""
    tree: str | None = None
    count: int = 1
    """Work that needs two VMs takes both slots at once. Otherwise pairs could wait on each other for ever."""
    for_sandbox: bool = False
    """Other work gives its slots back by itself."""
    since: float = field(default_factory=time.monotonic)
    """When it began to wait, and then when it got its slots."""
    overtaken: float = math.inf
    """When it first let others go ahead."""
    promoted: float = -math.inf
    """When a sandbox was last asked to make room for it."""
    asked_back: float = -math.inf
    """When the sandbox that holds it was last asked to make room."""
    granted: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def lane(self) -> Hashable:
        """Within a lane the first to come is the first served."""
        return self.tree, self.count, self.for_sandbox


class VmQueue:
    """Projects take turns, and within a project its lanes do. A limit of 1 lets a pair run, if it is alone."""

    def __init__(self, capacity: Callable[[], int], quota: Callable[[str], int | None], wait_seconds: float) -> None:
        self._capacity, self._quota, self._wait_seconds = capacity, quota, wait_seconds
        self.patience = min(PATIENCE_SECONDS, wait_seconds / 2)
        self.held: set[Ticket] = set()
        self.waiting: OrderedDict[str | None, OrderedDict[Hashable, deque[Ticket]]] = OrderedDict()
        self._used: Counter[str | None] = Counter()
        self._quotas: dict[str | None, float] = {}
        """As last looked up, so that a release never depends on the database."""
        self._recheck: asyncio.TimerHandle | None = None
        self._borrowers = Interruptible()

    def quota(self, project: str | None) -> float:
        self._quotas[project] = math.inf if project is None or (most := self._quota(project)) is None else most
        return self._quotas[project]

    @asynccontextmanager
    async def holding(self, ticket: Ticket) -> AsyncIterator[Ticket]:
        """The block must have ended its VMs when it ends."""
        await self.take(ticket)
        try:
            yield ticket
        finally:
            self.release(ticket)

    @contextmanager
    def borrowing(self, ticket: Ticket) -> Iterator[None]:
        """`holding`, for work that is only worth a spare slot. It ends with `Busy` as soon as other work wants that."""
        if not self.is_spare(ticket):
            raise Busy("no slot is spare")
        self._grant(ticket)
        try:
            with self._borrowers.under(ticket.project):
                yield
        finally:
            self.release(ticket)

    async def take(self, ticket: Ticket) -> None:
        """If this fails or is cancelled, the ticket holds nothing."""
        if self.has_room(ticket) and not self.waiting:
            return self._grant(ticket)
        self.waiting.setdefault(ticket.project, OrderedDict()).setdefault(ticket.lane, deque()).append(ticket)
        try:
            self._serve()
            if not ticket.granted.is_set():
                self._recall_for(ticket)
            async with asyncio.timeout(self._wait_seconds):
                await ticket.granted.wait()
        except BaseException as error:
            if not ticket.granted.is_set():
                self._dequeue(ticket)
            self.release(ticket)
            if not isinstance(error, TimeoutError):
                raise
            limit = f"the max_vms of project {ticket.project!r}" if self._over_quota(ticket) else "max_vms"
            waited = f"too few VMs came free in {self._wait_seconds:g} s"
            raise Busy(f"{waited}; close some sandboxes or their streams, or raise {limit}") from None

    def take_if_free(self, ticket: Ticket) -> bool:
        if fits := self.has_room(ticket):
            self._grant(ticket)
        return fits

    def has_room(self, ticket: Ticket) -> bool:
        self.quota(ticket.project)
        return not self._lacking(ticket)

    def is_spare(self, ticket: Ticket) -> bool:
        """Whether there is room that nobody waits for, other than projects that have used their quotas."""
        wanted = any(self._used[each] < self._quotas[each] for each in self.waiting)
        return not wanted and self.has_room(ticket)

    def release(self, ticket: Ticket, keep: int = 0) -> None:
        """Releasing twice does no harm."""
        if ticket in self.held:
            self._used[ticket.project] -= ticket.count - keep
            if not self._used[ticket.project]:
                del self._used[ticket.project]
            ticket.count = keep
            if not keep:
                self.held.remove(ticket)
        self._serve()

    def is_within_share(self, project: str, more: Counter[str], room: int) -> bool:
        """Whether each tree, with that much `more` work, keeps to its equal part of its project's part of `room`."""
        work = Counter(each.tree for each in self.held if each.project == project and not each.for_sandbox)
        for lane in self.waiting.get(project, {}).values():
            work[lane[0].tree] += len(lane)
        share = room / len({project, *self.waiting, *self._used}) / len({*more, *work})
        return all(work[tree] + count <= share for tree, count in more.items())

    def blocked(self) -> Iterator[tuple[Ticket, set[Ticket], int]]:
        """Those whose turns come next: each with the holders of slots that it could use, and how many it lacks."""
        for lanes in self.waiting.values():
            for lane in islice(lanes.values(), _LANES_EXAMINED):
                yield lane[0], set(self._rivals(lane[0])), self._lacking(lane[0])

    def promote(self, ticket: Ticket) -> None:
        """The next slot is being freed for this one."""
        ticket.promoted = time.monotonic()
        self.waiting.move_to_end(ticket.project, last=False)
        self.waiting[ticket.project].move_to_end(ticket.lane, last=False)

    def _recall_for(self, ticket: Ticket) -> None:
        projects = [ticket.project] if self._over_quota(ticket) else self._used
        self._borrowers.interrupt(projects, Busy("other work needs the slot"))

    def _serve(self) -> None:
        while ticket := self._next():
            self.waiting.move_to_end(ticket.project)
            self.waiting[ticket.project].move_to_end(ticket.lane)
            self._dequeue(ticket)
            self._grant(ticket)
        if self.waiting and not self._recheck:
            self._recheck = asyncio.get_running_loop().call_later(_RECHECK_SECONDS, self._serve_again)

    def _serve_again(self) -> None:
        self._recheck = None
        try:
            for project in self.waiting:
                self.quota(project)
        finally:
            self._serve()

    def _next(self) -> Ticket | None:
        if not self.waiting or self._used.total() >= self._capacity():
            return None
        for project, lanes in self.waiting.items():
            for lane in lanes.values() if self._used[project] < self._quotas[project] else ():
                if not self._lacking(first := lane[0]):
                    return first
                if self._keeps_its_turn(first):
                    if self._over_quota(first):
                        break
                    return None
                first.overtaken = min(first.overtaken, time.monotonic())
        return None

    def _keeps_its_turn(self, pair: Ticket) -> bool:
        """Whether the one free slot stays empty until there are two.

        Not for long work that was there before, or everyone would wait for that. But the pair does wait for those
        whom it has let go ahead, or it might never run.
        """
        recent = time.monotonic() - self.patience
        work = (each for each in self._rivals(pair) if not each.for_sandbox)
        return pair.promoted > recent or any(each.since > min(recent, pair.overtaken) for each in work)

    def _rivals(self, ticket: Ticket) -> Iterator[Ticket]:
        own = self._over_quota(ticket)
        return (each for each in self.held if not own or each.project == ticket.project)

    def _lacking(self, ticket: Ticket) -> int:
        return self._over_quota(ticket) or _excess(self._used.total(), ticket.count, self._capacity())

    def _over_quota(self, ticket: Ticket) -> int:
        return _excess(self._used[ticket.project], ticket.count, self._quotas[ticket.project])

    def _grant(self, ticket: Ticket) -> None:
        self.held.add(ticket)
        self._used[ticket.project] += ticket.count
        ticket.since = time.monotonic()
        ticket.granted.set()

    def _dequeue(self, ticket: Ticket) -> None:
        lanes = self.waiting[ticket.project]
        lanes[ticket.lane].remove(ticket)
        if not lanes[ticket.lane]:
            del lanes[ticket.lane]
        if not lanes:
            del self.waiting[ticket.project]


def _excess(used: int, count: int, limit: float) -> int:
    return int(max(used + min(count, max(limit, 1)) - limit, 0))
